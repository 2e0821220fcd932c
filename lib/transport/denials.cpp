// Why a key was refused, in words. Each function repeats a check of keys.cpp that has just failed.
#include <fmt/core.h>

#include "abi/flush.hpp"
#include "transport/keys.hpp"

namespace uroce::transport {
namespace {

std::string unknown(uint32_t key) {
    return fmt::format("has key {:#x}, which names no MR or window", key);
}

// Says nothing more, as that PD may be another user's.
std::string foreign(uint32_t key) {
    return fmt::format("has key {:#x}, which belongs to another PD", key);
}

}  // namespace

const char* name_of_access(uint32_t rights) {
    switch (rights & -rights) {
    case IBV_ACCESS_LOCAL_WRITE: return "IBV_ACCESS_LOCAL_WRITE";
    case IBV_ACCESS_REMOTE_WRITE: return "IBV_ACCESS_REMOTE_WRITE";
    case IBV_ACCESS_REMOTE_READ: return "IBV_ACCESS_REMOTE_READ";
    case IBV_ACCESS_REMOTE_ATOMIC: return "IBV_ACCESS_REMOTE_ATOMIC";
    case abi::kAccessFlushGlobal: return "IBV_ACCESS_FLUSH_GLOBAL";
    case abi::kAccessFlushPersistent: return "IBV_ACCESS_FLUSH_PERSISTENT";
    default: return "IBV_ACCESS_MW_BIND";
    }
}

std::string KeyTable::why_denied(const Accessor& who, uint32_t key, uint64_t address,
                                 uint64_t length, uint32_t right) const {
    const Denial denial = translate(who, key, address, length, right).denial;
    Key* entry = find(key >> 8);
    if (!entry) return unknown(key);
    if (entry->pd_ != who.pd) return foreign(key);

    const std::scoped_lock lock(entry->lock_);
    const Grant& grant = entry->grant_;
    const bool region = entry->kind_ == KeyKind::region;
    const std::string name = fmt::format("{} {:#x}", region ? "MR" : "window", key);
    switch (denial) {
    case Denial::other_qp: return fmt::format("uses {}, which QP {} bound", name, entry->qpn_);
    case Denial::no_right:
        return fmt::format("needs {}, which {} lacks", name_of_access(right & ~grant.access), name);
    case Denial::out_of_range:
        if (address < grant.iova)
            return fmt::format("starts {} bytes before {}", grant.iova - address, name);
        if (address - grant.iova > grant.length)
            return fmt::format("starts {} bytes past {}", address - grant.iova - grant.length,
                               name);
        return fmt::format("ends {} bytes past {}",
                           length - (grant.length - (address - grant.iova)), name);
    default:
        if (region || grant.key != key) return unknown(key);
        return fmt::format("uses {}, which {}", name,
                           entry->region_ ? "serves remote access only" : "is not bound");
    }
}

std::string KeyTable::why_not_bound(const Accessor& who, const abi::SendWqe::Bind& request) const {
    Key* window = find(request.window_key >> 8);
    if (!window) return unknown(request.window_key);
    if (window->pd_ != who.pd) return foreign(request.window_key);
    if (window->kind_ == KeyKind::region ||
        static_cast<uint32_t>(window->kind_) != request.window_type)
        return fmt::format("has key {:#x}, which is no window of type {}", request.window_key,
                           request.window_type);
    const uint32_t needed = rights_to_bind(request.access);
    if (!translate(who, request.region_key, request.address, request.length, needed))
        return why_denied(who, request.region_key, request.address, request.length, needed);
    if (window->kind_ == KeyKind::window_2)
        return fmt::format("needs window {:#x} to be invalidated first", request.window_key);
    return request.access & IBV_ACCESS_ZERO_BASED
               ? "is zero-based, which a window of type 1 cannot be"
               : "names an MR that is being deregistered";
}

std::string KeyTable::why_not_invalidated(const Accessor& who, uint32_t key) const {
    Key* window = find(key >> 8);
    if (!window) return unknown(key);
    if (window->pd_ != who.pd) return foreign(key);
    if (window->kind_ != KeyKind::window_2)
        return fmt::format("has key {:#x}, which is no window of type 2", key);
    const std::scoped_lock lock(window->lock_);
    if (window->grant_.key != key) return unknown(key);
    return fmt::format("names window {:#x}, which QP {} bound", key, window->qpn_);
}

}  // namespace uroce::transport
