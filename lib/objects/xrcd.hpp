// An XRC domain, and one context's handle on it.
#pragma once

#include <map>
#include <memory>

#include "base/fd.hpp"
#include "objects/context.hpp"

namespace uroce::objects {

// Shared by every context that opens the same file. All that it holds is on one worker.
struct XrcDomain {
    unsigned worker = 0;
    Fd file;  // keeps the inode's number from being reused
    std::map<uint32_t, std::weak_ptr<QueuePair>> qps;
};

class Xrcd : public Object {
public:
    static constexpr Kind kKind = Kind::xrcd;
    // Without a file the domain is private. `flags` are O_CREAT and O_EXCL.
    Xrcd(Context& context, Fd file, int flags);

    const std::shared_ptr<XrcDomain> domain;

private:
    Account::Claim descriptor_;
};

}  // namespace uroce::objects
