// Records frames as pcapng, for any number of readers. None of them can stall a worker.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.hpp"
#include "wire/bytes.hpp"

namespace uroce::worker {

class Capture {
public:
    enum class Direction : uint8_t { inbound = 1, outbound = 2 };
    using Id = uint64_t;

    // Gets the errno that ended a capture, from within flush() or drain(). A reader that closes its
    // pipe is no failure.
    using OnFailure = std::function<void(int error)>;

    // The descriptor must not block. The devices are pcapng's interfaces, in order.
    Id start(Fd output, const std::vector<std::string>& devices, std::optional<unsigned> only,
             OnFailure on_failure);
    // The reader still gets what was recorded by now.
    void stop(Id id);

    bool is_on() const { return on_.load(std::memory_order_relaxed); }
    void record(unsigned device, Direction direction, wire::Bytes frame, std::string_view comment);
    // For the readers of this device alone, who did not see the frame leave another.
    void record_from_switch(unsigned device, wire::Bytes frame);
    // Writes what the readers will take. Returns whether any of them remains.
    bool flush();
    // For the end: waits for readers while they make progress, and fails those that stall.
    void drain();
    uint64_t lost() const { return lost_; }

private:
    // What a slow reader may fall behind by.
    static constexpr size_t kMostBuffered = 16 << 20;

    struct Reader {
        Id id;
        Fd output;
        std::optional<unsigned> only;
        OnFailure on_failure;
        std::string buffer;
        size_t written = 0;
        uint64_t lost_since_last = 0;
        bool stopped = false;

        bool write_out(std::chrono::milliseconds timeout);
    };

    void append(Reader& reader, unsigned device, Direction direction, wire::Bytes frame,
                std::string_view comment);

    bool write_all(std::chrono::milliseconds timeout);

    std::mutex lock_;
    std::list<Reader> readers_;
    Id last_id_ = 0;
    std::atomic<bool> on_ = false;
    std::atomic<uint64_t> lost_ = 0;
};

}  // namespace uroce::worker
