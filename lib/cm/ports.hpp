// Which ids hold which ports, by Linux's rules. Each port space has its own 65,535.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "cm/id.hpp"

namespace uroce::cm {

class Ports {
public:
    explicit Ports(uint32_t seed) : last_ephemeral_(seed) {}

    // Gives the id this address, with a free port in place of 0. Throws EADDRINUSE, or
    // EADDRNOTAVAIL where a wildcard is in the way.
    // A free port may also serve ids whose peers differ from `remote`.
    void bind(Id& id, Endpoint local, const Endpoint& remote);
    // A listener shares its address with nobody. Throws as bind does.
    void claim(Id& id);
    // The id may hold none.
    void release(const Id& id);

    // `from_self` says that the device sent the request, as it must have to reach a loopback
    // address.
    Id* find_listener(uint64_t service_id, unsigned device, const wire::Gid& address,
                      bool from_self) const;
    // For whatever address.
    bool has_listener(uint64_t service_id, unsigned device) const;

private:
    uint16_t free_port(const Id& id, const Endpoint& local, const Endpoint& remote);
    void check_free(const Id& id, const Endpoint& local, bool sharing) const;

    std::multimap<uint64_t, Id*> holders_;  // by service id
    uint32_t last_ephemeral_;
};

}  // namespace uroce::cm
