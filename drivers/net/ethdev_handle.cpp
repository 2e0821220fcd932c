#include "net/ethdev_handle.hpp"

#include <rte_dev.h>
#include <rte_ethdev.h>
#include <rte_pci.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "base/join.hpp"

namespace uroce::net {
namespace {

std::string port_name(uint16_t id) {
    char name[RTE_ETH_NAME_MAX_LEN] = "";
    rte_eth_dev_get_name_by_port(id, name);
    return name;
}

std::vector<uint16_t> all_ports() {
    std::vector<uint16_t> ids;
    for (uint16_t id = rte_eth_find_next(0); id < RTE_MAX_ETHPORTS; id = rte_eth_find_next(id + 1))
        ids.push_back(id);
    return ids;
}

// EAL spells a PCI address in full; lspci leaves out the domain.
std::string device_name(const std::string& specification) {
    std::string name = specification.substr(0, specification.find(','));
    rte_pci_addr address{};
    if (rte_pci_addr_parse(name.c_str(), &address) != 0) return name;
    char full[PCI_PRI_STR_SIZE];
    rte_pci_device_name(&address, full, sizeof full);
    return full;
}

// Some drivers name a port after its device and more.
std::optional<uint16_t> find_port(const std::string& name) {
    if (uint16_t id = 0; rte_eth_dev_get_port_by_name(name.c_str(), &id) == 0) return id;
    for (const uint16_t id : all_ports()) {
        rte_eth_dev_info info{};
        if (rte_eth_dev_info_get(id, &info) == 0 && name == rte_dev_name(info.device)) return id;
    }
    return std::nullopt;
}

uint16_t find_or_probe(const std::string& specification) {
    const std::string name = device_name(specification);
    if (const auto id = find_port(name)) return *id;
    rte_dev_probe(specification.c_str());
    if (const auto id = find_port(name)) return *id;

    std::vector<std::string> names;
    std::ranges::transform(all_ports(), std::back_inserter(names), port_name);
    fail(ENODEV, "DPDK has no port \"{}\" and could not probe it; {}", specification,
         names.empty() ? "it has no ports" : "it has " + join(names, ", "));
}

}  // namespace

EthdevHandle::EthdevHandle(const std::string& specification) : id_(find_or_probe(specification)) {
    rte_eth_dev_owner owner{.name = "uroce"};
    if (rte_eth_dev_owner_new(&owner.id) != 0 || rte_eth_dev_owner_set(id_, &owner) != 0)
        fail(EBUSY, "port {} is already in use", name());
}

EthdevHandle::~EthdevHandle() {
    rte_eth_dev_stop(id_);
    rte_eth_dev_close(id_);
}

std::string EthdevHandle::name() const { return port_name(id_); }

}  // namespace uroce::net
