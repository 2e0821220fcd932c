#include "verbs/change.hpp"

#include "shim/saved_errno.hpp"
#include "shim/uncancellable.hpp"
#include "verbs/context.hpp"
#include "verbs/wrappers.hpp"

namespace uroce::verbs {
namespace {

bool overlaps(const ProcessLock& lock, const Context& context, Interval pages) {
    const Registrations* registered = context.registrations_if_any();
    return registered && registered->overlap(lock, pages);
}

}  // namespace

Change::Change(Interval pages, bool discards) : pages_(pages) {
    if (pages.empty() || !Registrations::exist()) return;
    if (InsideShim::now()) {
        Registrations::note_unreported_change();
        return;
    }
    {
        const ProcessLock lock;
        for (Context* context = lock.first_context(); context; context = context->next_open) {
            if (count_ == told_.size() || !overlaps(lock, *context, pages)) continue;
            ++context->visitors;
            told_[count_++] = {context, nullptr};
        }
    }
    if (count_ == 0) return;
    const shim::SavedErrno saved_errno;
    const shim::Uncancellable uncancellable;
    for (auto& [context, outcome] : std::span(told_).first(count_)) {
        Registrations& registered = *context->registrations_if_any();
        if (wrappers_may_allocate()) context->keep_connected();
        if (const auto reply = context->try_call(abi::BeginChange{pages, discards})) {
            outcome = &registered.status().changes[reply->outcome];
        } else {
            Registrations::note_unreported_change();
        }
    }
    Copying::await_those_begun();
}

Change::~Change() {
    for (const auto& [context, outcome] : std::span(told_).first(count_)) {
        if (now_at_ != pages_.from)
            context->registrations_if_any()->note_move(ProcessLock(), {now_at_, now_at_ + kept_});
        if (outcome) {
            outcome->kept = kept_;
            outcome->now_at = now_at_;
            outcome->done = 1;
        }
        --context->visitors;
    }
}

bool is_registered(Interval pages) {
    if (InsideShim::now() || !Registrations::exist()) return false;
    const ProcessLock lock;
    const Context* context = lock.first_context();
    while (context && !overlaps(lock, *context, pages)) context = context->next_open;
    return context != nullptr;
}

shim::OpenFile spare_maps() {
    if (InsideShim::now()) return {};
    const ProcessLock lock;
    for (const Context* context = lock.first_context(); context; context = context->next_open)
        if (const shim::OpenFile maps = context->spare_maps()) return maps;
    return {};
}

// Commands need no lock but their connection's, whose holder neither allocates nor takes this one.
void yield_userfaults(Interval pages) {
    if (InsideShim::now()) return;
    const shim::Uncancellable uncancellable;
    const ProcessLock lock(ProcessLock::During::command);
    for (Context* context = lock.first_context(); context; context = context->next_open)
        context->try_call(abi::YieldUserfaults{pages});
}

}  // namespace uroce::verbs
