// An open device: a program's objects, and the memory and descriptors that it shares.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "abi/commands.hpp"
#include "base/error.hpp"
#include "control/arena.hpp"
#include "control/device.hpp"
#include "control/event_channel.hpp"

namespace uroce::control {

// In the order in which a context ends them: each before those that it may use.
enum class Kind : uint8_t { qp, srq, mw, mr, ah, dm, cq, channel, xrcd, pd };

struct KindInfo {
    std::string_view name;
    std::string_view plural;        // its key in the status
    std::string_view destroy_verb;  // if a rule can make that fail
    fault::Limit limit = nullptr;
};
inline constexpr std::array<KindInfo, 10> kKinds{{
    {"QP", "qps", "destroy_qp", &fault::Limits::max_qp},
    {"SRQ", "srqs", "destroy_srq", &fault::Limits::max_srq},
    {"MW", "mws", "", &fault::Limits::max_mw},
    {"MR", "mrs", "dereg_mr", &fault::Limits::max_mr},
    {"AH", "ahs", "destroy_ah", &fault::Limits::max_ah},
    {"device memory", "dms", "", &fault::Limits::max_mr},
    {"CQ", "cqs", "destroy_cq", &fault::Limits::max_cq},
    {"completion channel", "channels", ""},
    {"XRC domain", "xrcds", ""},
    {"PD", "pds", "dealloc_pd", &fault::Limits::max_pd},
}};
constexpr const KindInfo& info(Kind kind) { return kKinds[static_cast<size_t>(kind)]; }

// The QPs that end with a context.
using EndingQps = std::vector<std::shared_ptr<QueuePair>>;

// An object holds those that it uses by shared pointer, which is what makes them busy.
class Object {
public:
    explicit Object(Kind kind) : kind(kind) {}
    Object(const Object&) = delete;
    virtual ~Object() = default;

    // Throws if the program may not destroy the object yet.
    virtual void check_idle() {}
    // Takes it out of the workers' reach, just before its end.
    virtual void retire(abi::Destroy::Reply& /*reply*/) {}
    // The same when its whole context ends, which waits for the workers once for all.
    virtual void abandon(EndingQps& /*qps*/) {}

    const Kind kind;
    Account::Claim claim;
};

class Context {
public:
    Context(Device& device, const Owner& owner, std::shared_ptr<Account> account);
    Context(const Context&) = delete;
    ~Context();

    // Throws if there may be no more of this kind.
    void check_room(Kind kind) const;
    abi::Handle add(std::shared_ptr<Object> object);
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
    const std::shared_ptr<Object>& find(abi::Handle handle, Kind kind) const;
    abi::Doorbell& doorbell(unsigned worker) const;
    void report_leftovers() const;
    void remove_doorbells();

    Arena::Block doorbells_;
    std::vector<Fd> wake_events_;
    std::array<std::map<abi::Handle, std::shared_ptr<Object>>, kKinds.size()> objects_;
    abi::Handle last_handle_ = 0;
    unsigned next_worker_;
};

}  // namespace uroce::control
