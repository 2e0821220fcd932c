#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "base/error.hpp"
#include "base/pages.hpp"
#include "config/buffers.hpp"
#include "config/values.hpp"
#include "doctor.hpp"
#include "dpdk_paths.hpp"
#include "sched/cpus.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

// The worker, and a program at each end.
constexpr size_t kCoresToPoll = 3;

struct Capability {
    unsigned number;
    const char* name;
};
constexpr Capability kNetRaw{CAP_NET_RAW, "CAP_NET_RAW"};
constexpr Capability kNetAdmin{CAP_NET_ADMIN, "CAP_NET_ADMIN"};

uint64_t number_in(const fs::path& file) {
    uint64_t number = 0;
    std::ifstream(file) >> number;
    return number;
}

// Empty if there is no such link.
std::string link_name(const fs::path& link) {
    std::error_code ignored;
    return fs::read_symlink(link, ignored).filename();
}

std::string bare_port(const config::Device& device) {
    return std::string(config::without_arguments(device.port));
}

void check_kernel(Findings& findings) {
    if (kernel_populates_pages()) return findings.good("kernel", "lets programs register memory");
    findings.fail("kernel", "lacks MADV_POPULATE_READ, so ibv_reg_mr fails",
                  "use Linux 5.14 or later");
}

// DPDK gives a virtual port to the driver whose name starts the port's.
bool has_driver_for(const std::string& name) {
    std::error_code ignored;
    return std::ranges::any_of(
        fs::directory_iterator(UROCE_DPDK_DRIVERS, ignored), [&](const fs::path& file) {
            const std::string library = file.filename();
            return ("librte_" + name).starts_with(library.substr(0, library.find('.')));
        });
}

void check_drivers(const config::Config& config, Findings& findings) {
    std::set<std::string> needed{"mempool_ring"};
    for (const config::Device& device : config.devices)
        if (const std::string port = bare_port(device); port.starts_with("net_"))
            needed.insert(port.substr(0, port.find_last_not_of("0123456789") + 1));
    std::erase_if(needed, has_driver_for);
    if (needed.empty()) findings.good("drivers", "found in " UROCE_DPDK_DRIVERS);
    for (const std::string& driver : needed) {
        std::string package = "librte-" + driver;
        std::ranges::replace(package, '_', '-');
        findings.fail("drivers", fmt::format("{} has no {}", UROCE_DPDK_DRIVERS, driver),
                      fmt::format("install it; on Debian, `sudo apt install '{}*'`", package));
    }
}

bool has(const Capability& capability) {
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
    check(::syscall(SYS_capget, &header, sets), "read the capabilities");
    return sets[CAP_TO_INDEX(capability.number)].effective & CAP_TO_MASK(capability.number);
}

const Capability* capability_for(const config::Device& device) {
    const std::string& port = device.port;
    if (port.starts_with("net_tap") || port.starts_with("net_af_xdp")) return &kNetAdmin;
    const bool opens_interface = !device.interface.empty() || port.starts_with("net_af_packet") ||
                                 (port.starts_with("net_pcap") && port.find("iface") != port.npos);
    return opens_interface ? &kNetRaw : nullptr;
}

void check_capability(const config::Device& device, Findings& findings) {
    const Capability* needed = capability_for(device);
    if (!needed) return findings.good("permissions", device.name + " needs no capability");
    const std::string need = fmt::format("{} needs {}", device.name, needed->name);
    if (has(*needed)) return findings.good("permissions", need + ", and has it");
    findings.fail("permissions", need, "run as root, or inside `unshare -Urn`");
}

void check_pci_device(const std::string& address, Findings& findings) {
    const fs::path device = "/sys/bus/pci/devices/" + address;
    if (!fs::exists(device))
        return findings.fail("PCI", "there is no device " + address,
                             "take an address from `dpdk-devbind.py --status-dev net`");
    // DPDK shares a ConnectX with the kernel's driver.
    const std::set<std::string> usable{"vfio-pci", "uio_pci_generic", "igb_uio", "mlx4_core",
                                       "mlx5_core"};
    const std::string driver = link_name(device / "driver");
    const std::string state =
        fmt::format("{} is bound to {}", address, driver.empty() ? "no driver" : driver);
    if (!usable.contains(driver))
        return findings.fail("PCI", state, "sudo dpdk-devbind.py --bind vfio-pci " + address);
    const std::string group = "/dev/vfio/" + link_name(device / "iommu_group");
    if (driver == "vfio-pci" && ::access(group.c_str(), R_OK | W_OK) != 0)
        return findings.fail("PCI", fmt::format("{}, but this user cannot open {}", state, group),
                             "run as root");
    findings.good("PCI", state);
}

void check_huge_pages(const config::Config& config, bool has_pci_port, Findings& findings) {
    if (!has_pci_port) return findings.good("huge pages", "not needed without a PCI port");
    const unsigned needed =
        config::mebibytes_needed(config, sched::workers_for(sched::usable_cpus()));
    constexpr std::string_view kPrefix = "hugepages-";  // then the size in KiB
    uint64_t free_kib = 0;
    std::error_code ignored;
    for (const fs::path& pool : fs::directory_iterator("/sys/kernel/mm/hugepages", ignored))
        free_kib += number_in(pool / "free_hugepages") *
                    std::stoull(pool.filename().string().substr(kPrefix.size()));
    const std::string state =
        fmt::format("{} MiB are free, and a PCI port needs {}", free_kib >> 10, needed);
    if (free_kib >> 10 >= needed) return findings.good("huge pages", state);
    findings.fail("huge pages", state, "sudo dpdk-hugepages.py --pagesize 2M --setup 1G");
}

void check_cores(const config::Config& config, Findings& findings) {
    const size_t cores = sched::usable_cpus();
    const std::string state = fmt::format("{} usable", cores);
    if (config.idle == config::Idle::sleep || cores >= kCoresToPoll)
        return findings.good("cores", state);
    findings.warn("cores",
                  fmt::format("{}, but with idle = \"poll\" a worker and two programs need {}",
                              state, kCoresToPoll),
                  "set idle = \"sleep\", or round trips may take milliseconds");
}

}  // namespace

void check_machine(const config::Config& config, Findings& findings) {
    check_kernel(findings);
    check_drivers(config, findings);
    bool has_pci_port = false;
    for (const config::Device& device : config.devices) {
        const bool is_pci = config::is_pci_port(device.port);
        is_pci ? check_pci_device(bare_port(device), findings) : check_capability(device, findings);
        has_pci_port |= is_pci;
    }
    check_huge_pages(config, has_pci_port, findings);
    check_cores(config, findings);
}

}  // namespace uroce::cli
