#include "transport/keys.hpp"

#include "abi/flush.hpp"

namespace uroce::transport {
namespace {

constexpr uint32_t kRemoteChange = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr uint32_t kRemote =
    kRemoteChange | IBV_ACCESS_REMOTE_READ | abi::kAccessFlushGlobal | abi::kAccessFlushPersistent;

}  // namespace

bool Key::add_window() {
    int count = windows_.load();
    while (count != kClosed)
        if (windows_.compare_exchange_weak(count, count + 1)) return true;
    return false;
}

void Key::unbind() {
    if (region_) --region_->windows_;
    region_ = nullptr;
}

Translation KeyTable::reach_through_window(Key& window, const Accessor& who, uint32_t key,
                                           uint64_t address, uint64_t length, uint32_t right) {
    const std::scoped_lock lock(window.lock_);
    if (!window.region_ || !(right & kRemote)) return {Denial::unknown_key};
    if (window.kind_ == KeyKind::window_2 && window.qpn_ != who.qpn) return {Denial::other_qp};
    return reach(window, key, address, length, right);
}

uint32_t KeyTable::rights_to_bind(uint32_t window_access) {
    return IBV_ACCESS_MW_BIND | (window_access & kRemoteChange ? IBV_ACCESS_LOCAL_WRITE : 0);
}

bool KeyTable::bind(const Accessor& who, const abi::SendWqe::Bind& request,
                    uint32_t new_key) const {
    Key* window = find(request.window_key >> 8);
    if (!window || window->pd_ != who.pd || window->kind_ == KeyKind::region ||
        static_cast<uint32_t>(window->kind_) != request.window_type)
        return false;
    const bool type_1 = window->kind_ == KeyKind::window_1;
    const bool zero_based = request.access & IBV_ACCESS_ZERO_BASED;
    // A type 1 window bound to nothing is how its owner takes access away.
    const bool to_nothing = type_1 && request.length == 0;

    const uint32_t needed = rights_to_bind(request.access);
    const Translation target =
        to_nothing ? Translation{}
                   : translate(who, request.region_key, request.address, request.length, needed);
    if (!target || (type_1 && zero_based)) return false;

    const std::scoped_lock lock(window->lock_);
    if (!type_1 && window->region_) return false;
    if (target.key && !target.key->add_window()) return false;
    window->unbind();
    window->region_ = target.key;
    window->qpn_ = who.qpn;
    window->grant_ = {.start = target.address,
                      .iova = zero_based ? 0 : request.address,
                      .length = request.length,
                      .access = request.access & kRemote & ~abi::kAccessFlushPersistent,
                      .key = window->number << 8 | (new_key & 0xff)};
    return true;
}

bool KeyTable::invalidate(const Accessor& who, uint32_t key) const {
    Key* window = find(key >> 8);
    if (!window || window->pd_ != who.pd || window->kind_ != KeyKind::window_2) return false;
    const std::scoped_lock lock(window->lock_);
    if (window->grant_.key != key || (window->region_ && window->qpn_ != who.qpn)) return false;
    window->unbind();
    return true;
}

}  // namespace uroce::transport
