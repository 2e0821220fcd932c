// A garbage collector or a debugger stops a thread wherever that happens to be.
#include <semaphore.h>

#include <csignal>

#include "rig.hpp"

namespace guest_check {
namespace {

// Repeats a step on another thread, which a signal handler can hold. There is one at a time.
class Stoppable {
public:
    explicit Stoppable(const std::function<void()>& step)
        : background_([this, step] {
              thread_ = ::pthread_self();
              step();
          }) {
        for (sem_t* each : {&answered_, &resumed_})
            check(::sem_init(each, 0, 0), "make a semaphore");
        REQUIRE(std::signal(SIGUSR1, stand_still) != SIG_ERR);
        while (thread_ == pthread_t{}) std::this_thread::yield();
    }

    void while_stopped(const std::function<void()>& action) {
        // Lets it get somewhere else.
        std::this_thread::sleep_for(20us);
        must(::pthread_kill(thread_, SIGUSR1), "signal a thread");
        await(answered_);
        const std::unique_ptr<sem_t, decltype(&resume)> resumer(&resumed_, resume);
        action();
    }
    void finish() { background_.finish(); }

private:
    static void await(sem_t& semaphore) {
        while (::sem_wait(&semaphore) != 0) continue;
    }
    static void stand_still(int) {
        ::sem_post(&answered_);
        await(resumed_);
        ::sem_post(&answered_);
    }
    static void resume(sem_t* resumed) {
        ::sem_post(resumed);
        await(answered_);
    }

    static inline sem_t answered_, resumed_;
    std::atomic<pthread_t> thread_{};
    Background background_;
};

// As a collector does, to see which pages get written.
void protect_while_stopped(const Nic& nic, const std::function<void()>& step) {
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    Stoppable other(step);
    for (int round = 0; round < 500; ++round)
        other.while_stopped([&] {
            protect(block, kSize, PROT_READ);
            protect(block, kSize, kReadWrite);
        });
    other.finish();
    require_live_at(region.get(), block, block);
}

void stopped_in_a_verb() {
    const Nic nic;
    protect_while_stopped(nic, [&] {
        ibv_port_attr port{};
        must(ibv_query_port(nic.context, 1, &port), "query a port");
    });
}

void stopped_in_madvise() {
    uint8_t* page = map(kPage);
    protect_while_stopped(Nic(), [&] { check(::madvise(page, kPage, MADV_DONTNEED), "discard"); });
}

// The pages have moved, and mremap does not return until the WRITE has completed.
void stopped_in_mremap() {
    const Nic nic;
    uint8_t* const block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    Probe probe(region.get(), block);
    std::atomic<uint8_t*> view = block;
    Stoppable mover([&] { view = move_away(view, kSize); });
    for (bool has_moved = false; !has_moved;)
        mover.while_stopped([&] {
            has_moved = ::msync(view, kSize, MS_ASYNC) != 0;
            if (has_moved) probe.write(pattern(1, 256));
        });
    mover.finish();
    REQUIRE(holds(view, pattern(1, 256)));
    require_live_at(region.get(), block, view);
}

// As in a handler that cleans up after SIGINT, the interrupted call has not returned.
void closed_while_stopped_in_mremap() {
    Context context = open_device();
    uint8_t* const block = map(kSize);
    std::ignore = reg_mr(alloc_pd(context.get()).release(), block, kSize).release();
    std::atomic<uint8_t*> view = block;
    Stoppable mover([&] { view = move_away(view, kSize); });
    while (context)
        mover.while_stopped([&] {
            if (::msync(view, kSize, MS_ASYNC) != 0)
                must(ibv_close_device(context.release()), "close the device");
        });
    mover.finish();
    require_working(Nic().pd);
}

}  // namespace

Table stopped_thread_cases() {
    return {
        {"stopped-in-verb", stopped_in_a_verb},
        {"stopped-in-madvise", stopped_in_madvise},
        {"stopped-in-mremap", stopped_in_mremap},
        {"closed-in-mremap", closed_while_stopped_in_mremap},
    };
}

}  // namespace guest_check
