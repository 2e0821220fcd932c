#include "dma/helper.hpp"

#include <pthread.h>

#include "sched/thread.hpp"
#include "sched/waits.hpp"

namespace uroce::dma {

Helper::Helper() : thread_([this] { run(); }) {
    ::pthread_setname_np(thread_.native_handle(), "uroce-dma");
}

Helper::~Helper() {
    finish();
    set_state(State::ended);
}

void Helper::start(const Job& job) {
    job_ = &job;
    worker_cpu_.store(sched::this_cpu(), std::memory_order_relaxed);
    set_state(State::offered);
}

bool Helper::finish() {
    State seen = state_.load();
    if (seen == State::offered && state_.compare_exchange_strong(seen, State::idle)) {
        (*job_)();
        return false;
    }
    if (seen == State::running) await_change_from(State::running);
    return true;
}

void Helper::run() {
    while (await_change_from(State::idle) != State::ended) {
        // The kernel often wakes a thread on the CPU of the one that woke it.
        const sched::CpuBits worker_cpu = worker_cpu_.load(std::memory_order_relaxed);
        if (worker_cpu == sched::this_cpu()) sched::move_away_from(worker_cpu);
        cpu_.store(sched::this_cpu(), std::memory_order_relaxed);

        if (State offered = State::offered;
            state_.compare_exchange_strong(offered, State::running)) {
            (*job_)();
            set_state(State::idle);
        }
    }
}

void Helper::set_state(State state) {
    state_ = state;
    state_.notify_one();
}

Helper::State Helper::await_change_from(State state) const {
    for (const Time start = Clock::now();;) {
        if (const State seen = state_.load(); seen != state) return seen;
        if (sched::blocks_for_partner(Clock::now() - start)) state_.wait(state);
    }
}

}  // namespace uroce::dma
