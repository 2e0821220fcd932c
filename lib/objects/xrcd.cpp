#include "objects/xrcd.hpp"

#include <fcntl.h>
#include <sys/stat.h>

namespace uroce::objects {
namespace {

std::shared_ptr<XrcDomain> open_domain(Context& context, Fd file, int flags) {
    if (!file) {
        if (flags != O_CREAT) fail(EINVAL, "without a file, oflags must be O_CREAT");
        return std::make_shared<XrcDomain>(XrcDomain{context.next_worker()});
    }
    struct stat status{};
    check(::fstat(file.get(), &status), "look at the file");
    auto& domains = context.device.xrc_domains;
    std::erase_if(domains, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<XrcDomain>& named = domains[{status.st_dev, status.st_ino}];
    if (auto domain = named.lock()) {
        if (flags & O_EXCL) fail(EINVAL, "O_EXCL is set, and the file has a domain already");
        return domain;
    }
    if (!(flags & O_CREAT)) fail(EAGAIN, "the file has no domain, and O_CREAT is not set");
    auto domain = std::make_shared<XrcDomain>(XrcDomain{context.next_worker(), std::move(file)});
    named = domain;
    return domain;
}

}  // namespace

Xrcd::Xrcd(Context& context, Fd file, int flags)
    : Object(kKind), domain(open_domain(context, std::move(file), flags)) {
    if (domain->file) descriptor_ = context.account->claim_descriptors(1);
}

}  // namespace uroce::objects
