// A memory region.
#pragma once

#include "objects/backing.hpp"
#include "objects/key_owner.hpp"

namespace uroce::objects {

class Mr : public KeyOwner {
public:
    static constexpr Kind kKind = Kind::mr;
    Mr(Context& context, const abi::RegisterRegion& request, const Registrant& registrant);

    // The key stays. So does everything else if this fails.
    void reregister(const abi::ReregisterRegion& request, const Registrant& registrant);
    // From now on the NIC reaches these pages at `alias`.
    void alias(Interval pages, uint64_t alias);
    void check_idle() override;

private:
    void define(const abi::RegisterRegion& request, const Registrant& registrant, bool same_pages);

    std::shared_ptr<Backing> backing_;
};

// These two find a region by its key, as the data path does.

// Writes a payload that came in a CQE. Does nothing unless the target lies in a region of `memory`.
abi::Scatter::Reply scatter(const Context& context, const ClientMemory& memory,
                            const abi::Scatter& request);
// The address in the program's memory of part of an on-demand region.
uint64_t locate(const Context& context, const abi::Locate& request);

}  // namespace uroce::objects
