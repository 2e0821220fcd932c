// What a program's thread does while it waits for a worker, which may need this very core.
#pragma once

#include <span>
#include <utility>

#include "abi/rings.hpp"
#include "base/yielder.hpp"

namespace uroce::verbs {

class Waiting {
public:
    using Workers = std::span<const abi::Doorbell>;

    static Waiting& of_this_thread() {
        [[gnu::tls_model("initial-exec")]] static constinit thread_local Waiting waiting;
        return waiting;
    }

    void note_progress() { first_empty_ = nullptr; }

    // A program that polls several CQs in turn is idle only once it has been round them all.
    bool has_come_round(const void* empty_cq) {
        if (first_empty_ && first_empty_ != empty_cq && ++others_ < kMostInRound) return false;
        others_ = 0;
        return std::exchange(first_empty_, empty_cq) != nullptr;
    }

    void for_completion(Workers workers);

private:
    static constexpr unsigned kMostInRound = 32;

    // Returns whether a worker is streaming, and this thread in its way.
    bool keep_clear_of(Workers workers, Time now);

    Yielder yielder_;
    const void* first_empty_ = nullptr;
    unsigned others_ = 0;
    Time next_move_;
};

}  // namespace uroce::verbs
