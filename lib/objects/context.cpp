#include "objects/context.hpp"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/random.hpp"
#include "objects/queue_pair.hpp"
#include "objects/reserve.hpp"

namespace uroce::objects {

Context::Context(Device& device, const Owner& owner, std::shared_ptr<Account> account)
    : device(device),
      owner(owner),
      token{{random_number(), random_number()}},
      account(std::move(account)),
      descriptors(this->account->claim_descriptors(EventChannel::kDescriptors +
                                                   device.services.workers.size())),
      arena(*this->account),
      async_events(device.services.loop),
      doorbells_(arena, device.services.workers.size() * sizeof(abi::Doorbell)),
      next_worker_(std::ranges::min_element(device.qps_on_worker) - device.qps_on_worker.begin()) {
    static unsigned marks = 0;
    require_spare_memory();
    try {
        for (worker::Worker& worker : device.services.workers) {
            const Fd& event = wake_events_.emplace_back(
                check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd"));
            check(::fcntl(event.get(), F_SETSIG, 1 + marks++ % 64), "mark an eventfd");
            worker.call([&] {
                worker.add_doorbell(doorbell(worker.index), device.queue(worker.index),
                                    event.get());
            });
        }
    } catch (...) {
        remove_doorbells();
        throw;
    }
    update_post_faults();
    device.contexts.insert(this);
}

Context::~Context() {
    device.contexts.erase(this);
    remove_doorbells();
    report_leftovers();
    arena.freeze();
    for (auto& objects : objects_) {
        if (objects.empty()) continue;
        EndingQps qps;
        for (const auto& [handle, object] : objects) object->abandon(qps);
        QueuePair::end_all(std::move(qps));
        device.services.await_workers();
        objects.clear();
    }
}

void Context::remove_doorbells() {
    for (unsigned index = 0; index < wake_events_.size(); ++index) {
        worker::Worker& worker = device.services.workers[index];
        worker.call([&] { worker.remove_doorbell(doorbell(index), wake_events_[index].get()); });
    }
}

void Context::report_leftovers() const {
    std::string list;
    for (size_t kind = 0; kind < kKinds.size(); ++kind)
        if (const size_t count = objects_[kind].size())
            list += fmt::format("{}{} {}{}", list.empty() ? "" : ", ", count, kKinds[kind].name,
                                count > 1 ? "s" : "");
    if (!list.empty())
        device.services.explanations.add(
            owner, abi::Blame::program,
            fmt::format("process {} left behind {} on {}", owner.pid, list, device.name()));
}

abi::Doorbell& Context::doorbell(unsigned worker) const {
    return reinterpret_cast<abi::Doorbell*>(doorbells_.data())[worker];
}

void Context::update_post_faults() {
    const auto posts = std::span(abi::kFallibleVerbs).first(abi::kPostCount);
    doorbell(0).posts_may_fail = std::ranges::any_of(
        posts, [&](std::string_view verb) { return device.services.faults.watches_verb(verb); });
}

void Context::check_room(Kind kind) const {
    const KindInfo& about = info(kind);
    require_spare_memory();
    if (!about.limit) return;
    const uint64_t limit = device.limits().*about.limit;
    if (count(kind) >= limit)
        fail(ENOMEM, "the context already has {} {}s, which is its limit", limit, about.name);
    account->check_room(about.name, abi::Capabilities{}.*about.limit);
}

Object& Context::add(Kind kind, const std::function<std::shared_ptr<Object>()>& make) {
    check_room(kind);
    // Allocate first. A new object is already in the workers' tables, so nothing may fail after it.
    Account::Claim claim = account->claim_object(info(kind).name);
    Objects::node_type entry = Objects{{0, nullptr}}.extract(0);
    Object& object = *(entry.mapped() = make());

    const auto taken = [&](const Objects& objects) { return objects.contains(last_handle_); };
    while (++last_handle_ == 0 || std::ranges::any_of(objects_, taken)) {
    }
    entry.key() = object.handle = last_handle_;
    object.claim = std::move(claim);
    objects_[static_cast<size_t>(kind)].insert(std::move(entry));
    return object;
}

const std::shared_ptr<Object>& Context::find(abi::Handle handle, Kind kind) const {
    const auto& objects = objects_[static_cast<size_t>(kind)];
    const auto found = objects.find(handle);
    if (found == objects.end())
        fail(EINVAL, "the {} is missing, destroyed or from another context", info(kind).name);
    return found->second;
}

abi::Destroy::Reply Context::destroy(abi::Handle handle) {
    for (auto& objects : objects_) {
        const auto found = objects.find(handle);
        if (found == objects.end()) continue;
        Object& object = *found->second;
        const KindInfo& about = info(object.kind);
        if (!about.destroy_verb.empty())
            device.services.faults.judge_call(about.destroy_verb, device.name());
        if (const long users = found->second.use_count() - 1)
            fail(EBUSY, "destroy {}: it is still in use by {} other object{}", about.name, users,
                 users > 1 ? "s" : "");
        // A NIC starts on a request before a later verb can reach it. Programs such as mckey rely
        // on that: they post a send, and destroy its QP, address handle or region at once.
        device.services.await_workers();
        object.check_idle();

        abi::Destroy::Reply reply{};
        object.retire(reply);
        objects.erase(found);
        return reply;
    }
    fail(ENOENT, "destroy: the context has no object with handle {}", handle);
}

}  // namespace uroce::objects
