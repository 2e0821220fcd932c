// An open device: a program's objects, and the memory and descriptors that it shares.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>

#include "abi/commands.hpp"
#include "base/error.hpp"
#include "objects/arena.hpp"
#include "objects/device.hpp"
#include "objects/event_channel.hpp"
#include "objects/object.hpp"

namespace uroce::objects {

class Context {
public:
    Context(Device& device, const Owner& owner, std::shared_ptr<Account> account);
    Context(const Context&) = delete;
    ~Context();

    // Fails with ENOMEM if the context or its account may have no more of this kind.
    template <class T, class... Args>
    T& create(Args&&... args) {
        return static_cast<T&>(
            add(T::kKind, [&] { return std::make_shared<T>(*this, std::forward<Args>(args)...); }));
    }
    template <class T>
    std::shared_ptr<T> get(abi::Handle handle) const {
        return std::static_pointer_cast<T>(find(handle, T::kKind));
    }
    template <class T>
    std::shared_ptr<T> get_if_set(abi::Handle handle) const {
        return handle ? get<T>(handle) : nullptr;
    }
    abi::Destroy::Reply destroy(abi::Handle handle);
    size_t count(Kind kind) const { return objects_[static_cast<size_t>(kind)].size(); }

    // Takes the workers in turn. Programs that start together start at the same one, so that the
    // two ends of their connections tend to share a worker.
    unsigned next_worker() { return next_worker_++ % wake_events_.size(); }
    abi::Location doorbells() const { return doorbells_.location(); }
    const std::vector<Fd>& wake_events() const { return wake_events_; }
    void update_post_faults();

    Device& device;
    const Owner owner;
    const abi::Token token;
    const std::shared_ptr<Account> account;
    const Account::Claim descriptors;
    Arena arena;
    EventChannel async_events;
    uint64_t device_memory_used = 0;
    bool inline_limit_explained = false;

private:
    using Objects = std::map<abi::Handle, std::shared_ptr<Object>>;

    void check_room(Kind kind) const;
    Object& add(Kind kind, const std::function<std::shared_ptr<Object>()>& make);
    const std::shared_ptr<Object>& find(abi::Handle handle, Kind kind) const;
    abi::Doorbell& doorbell(unsigned worker) const;
    void report_leftovers() const;
    void remove_doorbells();

    Arena::Block doorbells_;
    std::vector<Fd> wake_events_;
    std::array<Objects, kKinds.size()> objects_;
    abi::Handle last_handle_ = 0;
    unsigned next_worker_;
};

}  // namespace uroce::objects
