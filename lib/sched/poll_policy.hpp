// When a program's thread gives up its core after an empty poll, since a worker may need that core.
// It does so only while it is plainly waiting: polling again and again with no work in between.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "sched/core_sharing.hpp"

namespace uroce::sched {

// What a program can see of one worker.
struct WorkerState {
    CpuBits cpus = 0;  // where it and its helper run; none if it sleeps
    bool streaming = false;
    bool asleep = false;
};

// A progress loop, such as MPI's, takes under a microsecond from one poll to the next. On an
// emulated processor everything takes longer, and the time for 32 empty calls shows by how much.
constexpr Duration longest_gap_between_polls(Duration calls_take) {
    using std::chrono::microseconds;
    return std::clamp<Duration>(32 * calls_take - microseconds(4), microseconds(1),
                                microseconds(30));
}

class PollPolicy {
public:
    void note_progress() {
        polls_ = 0;
        next_real_time_check_ = {};
    }

    // Nothing if the thread is not waiting. Most polls need no answer from `thread`, which has
    // longest_gap(), is_real_time(), cpu(), worker_count() and worker(index).
    template <class Thread>
    std::optional<Action> after_empty_poll(const void* cq, Time now, const CoreSharing& core,
                                           const Thread& thread) {
        if (longest_gap_ == Duration()) longest_gap_ = thread.longest_gap();
        const bool is_waiting = is_plainly_waiting(cq, now);
        if (next_real_time_check_ == Time()) next_real_time_check_ = now + kCheckInterval;
        const bool is_overdue = now >= next_real_time_check_;
        if (is_overdue) {
            next_real_time_check_ = now + kCheckInterval;
            is_real_time_ = thread.is_real_time();
        }
        if (is_real_time_) return wait_in_real_time(is_waiting, is_overdue, thread);
        return is_waiting ? std::optional(wait(now, core, thread)) : std::nullopt;
    }

    // The time that the action took is no work between two polls.
    void note_action_done(Time now) { last_poll_ = now; }

private:
    static constexpr uint64_t kLeastPolls = 8;
    static constexpr Duration kCheckInterval = std::chrono::milliseconds(1);
    // A few bursts. The kernel adds its timer slack, usually 50 microseconds, to each of these.
    static constexpr Duration kStreamingSleep = std::chrono::microseconds(100);
    static constexpr Duration kShortestSleep = std::chrono::nanoseconds(1);
    // A real-time thread has no slack.
    static constexpr Duration kRealTimeSleep = std::chrono::microseconds(20);

    // A program that polls several CQs in turn is waiting only once it has been round them all.
    bool is_plainly_waiting(const void* cq, Time now) {
        if (now - std::exchange(last_poll_, now) > longest_gap_) polls_ = 0;
        const bool has_come_round = cq == marked_cq_;
        // The mark moves ever more rarely, so it settles on a CQ of the round, however long that
        // is.
        if (std::has_single_bit(++polls_)) marked_cq_ = cq;
        return has_come_round && polls_ >= kLeastPolls;
    }

    template <class Thread>
    static Action wait(Time now, const CoreSharing& core, const Thread& thread) {
        CpuBits taken = 0;
        bool streaming = false;
        for (unsigned index = 0; index < thread.worker_count(); ++index) {
            const WorkerState worker = thread.worker(index);
            taken |= worker.cpus;
            streaming |= worker.streaming;
        }
        if (streaming && ((taken & thread.cpu()) || !core.is_alone()))
            return {Action::sleep, kStreamingSleep};
        return core.is_crowded(now) ? Action{Action::sleep, kShortestSleep}
                                    : core.spin_or_yield(now);
    }

    // A real-time thread yields to no worker. Even if it works between its polls, what it has been
    // polling for so long can come only once it sleeps. A worker that seems asleep may have been
    // woken by a timer or a frame.
    template <class Thread>
    static std::optional<Action> wait_in_real_time(bool is_waiting, bool is_overdue,
                                                   const Thread& thread) {
        for (unsigned index = 0; index < thread.worker_count(); ++index) {
            const WorkerState worker = thread.worker(index);
            if ((worker.asleep ? is_waiting && is_overdue : is_waiting || is_overdue) &&
                (!worker.cpus || (worker.cpus & thread.cpu())))
                return Action{Action::sleep, kRealTimeSleep};
        }
        return std::nullopt;
    }

    Duration longest_gap_{};
    Time last_poll_;
    // Empty polls in a row with no work between them, and the CQ of one of them.
    uint64_t polls_ = 0;
    const void* marked_cq_ = nullptr;
    Time next_real_time_check_;
    bool is_real_time_ = false;
};

}  // namespace uroce::sched
