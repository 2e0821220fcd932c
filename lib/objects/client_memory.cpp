#include "objects/client_memory.hpp"

namespace uroce::objects {

ClientProcess::ClientProcess(Services& services, abi::Token id, Account& account,
                             dma::Userfaults events)
    : id(id),
      pins(std::move(events)),
      services_(services),
      descriptors_(account.claim_descriptors(2)) {
    if (pins.descriptor() >= 0)
        changing_.emplace(services.loop, pins.descriptor(), [this] { pins.catch_up(); });
}

ClientMemory::ClientMemory(Services& services, Account& account, const ucred& peer,
                           const abi::Process& request, std::vector<Fd> descriptors)
    : space(peer, descriptors.empty() ? Fd() : std::move(descriptors[0]), request.probe_address) {
    const abi::Token id = request.token;
    if (const auto known = services.processes.find(id); known != services.processes.end()) {
        process = known->second.lock();
    } else {
        descriptors.resize(3);
        process = std::make_shared<ClientProcess>(
            services, id, account,
            dma::Userfaults(std::move(descriptors[1]), std::move(descriptors[2])));
        services.processes[id] = process;
    }
    space.pins = &pins();
    pins().attach(status());
}

}  // namespace uroce::objects
