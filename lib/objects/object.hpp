// What every verbs object has in common.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "abi/capabilities.hpp"
#include "abi/commands.hpp"
#include "base/error.hpp"
#include "objects/account.hpp"

namespace uroce::objects {

class QueuePair;

// In the order in which a context ends them: each before those that it may use.
enum class Kind : uint8_t { qp, srq, mw, mr, ah, dm, cq, channel, xrcd, pd };

struct KindInfo {
    std::string_view name;
    std::string_view plural;        // its key in the status
    std::string_view destroy_verb;  // if a fault rule can make it fail
    abi::Capability limit = nullptr;
};
inline constexpr std::array<KindInfo, 10> kKinds{{
    {"QP", "qps", "destroy_qp", &abi::Capabilities::max_qp},
    {"SRQ", "srqs", "destroy_srq", &abi::Capabilities::max_srq},
    {"MW", "mws", "", &abi::Capabilities::max_mw},
    {"MR", "mrs", "dereg_mr", &abi::Capabilities::max_mr},
    {"AH", "ahs", "destroy_ah", &abi::Capabilities::max_ah},
    {"device memory", "dms", "", &abi::Capabilities::max_mr},
    {"CQ", "cqs", "destroy_cq", &abi::Capabilities::max_cq},
    {"completion channel", "channels", ""},
    {"XRC domain", "xrcds", ""},
    {"PD", "pds", "dealloc_pd", &abi::Capabilities::max_pd},
}};
constexpr const KindInfo& info(Kind kind) { return kKinds[static_cast<size_t>(kind)]; }

// The QPs that end with a context.
using EndingQps = std::vector<std::shared_ptr<QueuePair>>;

// An object holds a shared pointer to each object that it uses. While there is one, destroying
// that object fails with EBUSY.
class Object {
public:
    explicit Object(Kind kind) : kind(kind) {}
    Object(const Object&) = delete;
    virtual ~Object() = default;

    // Throws if the program may not destroy the object yet.
    virtual void check_idle() {}
    // Called just before the program destroys it. When this returns, no worker uses it.
    virtual void retire(abi::Destroy::Reply& /*reply*/) {}
    // Called in place of retire when the whole context ends. It only leaves the tables; the context
    // then ends `qps` and waits for the workers, once for all objects of a kind.
    virtual void abandon(EndingQps& /*qps*/) {}

    const Kind kind;
    // Set by Context::create.
    abi::Handle handle = 0;
    Account::Claim claim;
};

// Fails with EINVAL if a program's number is too large.
inline void check_at_most(std::string_view name, uint64_t value, std::string_view limit_name,
                          uint64_t limit) {
    if (value > limit) fail(EINVAL, "{} is {}, above {} {}", name, value, limit_name, limit);
}

}  // namespace uroce::objects
