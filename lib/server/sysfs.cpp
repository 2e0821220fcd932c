#include "server/sysfs.hpp"

#include <fcntl.h>
#include <net/if.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/error.hpp"
#include "wire/address.hpp"

namespace uroce::server {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "uroce-sysfs-";
constexpr off_t kSpareBytes = 256 << 10;

// Collects the files below one folder.
class Folder {
public:
    Folder(Sysfs::Files& files, std::string path) : files_(files), path_(std::move(path)) {}

    Folder operator/(const std::string& name) const { return {files_, path_ + "/" + name}; }
    void set(const std::string& name, const auto& value) const {
        files_[path_ + "/" + name] = {fmt::format("{}\n", value)};
    }
    void link(const std::string& name, const std::string& target) const {
        files_[path_ + "/" + name] = {target, true};
    }

private:
    Sysfs::Files& files_;
    std::string path_;
};

std::string hex_groups(const void* data, size_t size) {
    const auto* bytes = static_cast<const uint8_t*>(data);
    std::string text;
    for (size_t i = 0; i < size; i += 2)
        text += fmt::format("{}{:02x}{:02x}", i ? ":" : "", bytes[i], bytes[i + 1]);
    return text;
}

std::string interface_name(uint32_t index) {
    char name[IFNAMSIZ];
    return index && ::if_indextoname(index, name) ? name : "";
}

std::string interface_of(const SysfsDevice& device) {
    std::string name = device.interface;
    for (const auto& gid : device.gids.entries)
        if (name.empty()) name = interface_name(gid.entry.ndev_ifindex);
    return name;
}

std::string rate_of(const ibv_port_attr& port) {
    using Named = std::pair<double, const char*>;
    static const std::map<int, Named> speeds{
        {1, {2.5, "SDR"}}, {2, {5, "DDR"}},   {4, {10, "QDR"}},  {8, {10, "FDR10"}},
        {16, {14, "FDR"}}, {32, {25, "EDR"}}, {64, {50, "HDR"}}, {128, {100, "NDR"}}};
    static const std::map<int, int> widths{{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
    const auto [rate, name] = speeds.at(speeds.contains(port.active_speed) ? port.active_speed : 1);
    const int lanes = widths.at(widths.contains(port.active_width) ? port.active_width : 1);
    return fmt::format("{:g} Gb/sec ({}X {})", rate * lanes, lanes, name);
}

void describe_gids(const Folder& port, const SysfsDevice& device, const std::string& interface) {
    for (size_t i = 0; i < std::size(device.gids.entries); ++i) {
        const auto& [entry, vlan, mac] = device.gids.entries[i];
        const std::string index = std::to_string(i);
        port.set("gids/" + index, hex_groups(entry.gid.raw, sizeof entry.gid.raw));
        if (wire::Gid::from_bytes(entry.gid.raw) == wire::Gid{}) continue;

        port.set("gid_attrs/types/" + index,
                 entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
        std::string netdev = interface_name(entry.ndev_ifindex);
        if (netdev.empty()) {
            netdev = interface.empty() ? device.name : interface;
            if (wire::VlanId(vlan).tagged()) netdev += fmt::format(".{}", vlan);
        }
        port.set("gid_attrs/ndevs/" + index, netdev);
    }
}

void describe_port(const Folder& port, const ibv_port_attr& attributes) {
    const bool active = attributes.state == IBV_PORT_ACTIVE;
    port.set("state", active ? "4: ACTIVE" : "1: DOWN");
    port.set("phys_state", active ? "5: LinkUp" : "3: Disabled");
    port.set("rate", rate_of(attributes));
    port.set("link_layer", "Ethernet");
    port.set("cap_mask", fmt::format("{:#010x}", attributes.port_cap_flags));
    port.set("lid", "0x0");
    port.set("lid_mask_count", 0);
    port.set("sm_lid", "0x0");
    port.set("sm_sl", 0);
    port.set("pkeys/0", "0xffff");
}

void describe_counters(const Folder& port, const SysfsDevice& device) {
    for (const auto& [name, value] : device.counters) {
        port.set(fmt::format("hw_counters/{}", name), value);
        // InfiniBand's own counters, which count data in words of four bytes.
        if (name == "sent_pkts") port.set("counters/port_xmit_packets", value);
        if (name == "rcvd_pkts") port.set("counters/port_rcv_packets", value);
        if (name == "sent_bytes") port.set("counters/port_xmit_data", value / 4);
        if (name == "rcvd_bytes") port.set("counters/port_rcv_data", value / 4);
    }
}

// A device in software is near every CPU.
std::string mask_of_all_cpus() {
    const long cpus = ::sysconf(_SC_NPROCESSORS_CONF);
    std::string mask = fmt::format("{:x}", (1ULL << ((cpus - 1) % 32 + 1)) - 1);
    for (long covered = 32; covered < cpus; covered += 32) mask += ",ffffffff";
    return mask;
}

void describe_device(const Folder& folder, const SysfsDevice& device) {
    const std::string guid = hex_groups(&device.guid, sizeof device.guid);
    folder.set("node_type", "1: CA");
    folder.set("node_guid", guid);
    folder.set("sys_image_guid", guid);
    folder.set("node_desc", device.name);
    folder.set("fw_ver", UROCE_VERSION);
    folder.set("device/vendor", fmt::format("{:#06x}", device.vendor_id));
    folder.set("device/device", fmt::format("{:#06x}", device.part_id));
    folder.set("device/numa_node", -1);
    folder.set("device/local_cpus", mask_of_all_cpus());

    const std::string interface = interface_of(device);
    if (!interface.empty()) folder.set("device/net/" + interface + "/dev_port", 0);
    describe_port(folder / "ports/1", device.port);
    describe_gids(folder / "ports/1", device, interface);
    describe_counters(folder / "ports/1", device);
}

void describe_nodes(const Folder& view, const SysfsDevice& device) {
    const std::string node = fmt::format("uverbs{}", device.index);
    const Folder verbs = view / "class/infiniband_verbs" / node;
    verbs.set("ibdev", device.name);
    verbs.set("abi_version", 1);
    verbs.link("device", "../../infiniband/" + device.name + "/device");
    view.link("dev/infiniband/" + node, "/dev/null");
    view.link("dev/infiniband/rdma_cm", "/dev/null");
}

Fd open_folder(const fs::path& path) {
    return Fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

void remove_abandoned(const fs::path& parent) {
    std::error_code ignored;
    for (const fs::path& path : fs::directory_iterator(parent, ignored)) {
        if (!path.filename().string().starts_with(kFolderPrefix)) continue;
        const Fd folder = open_folder(path);
        struct stat status{};
        if (::fstat(folder.get(), &status) == 0 && status.st_uid == ::geteuid() &&
            ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0)
            fs::remove_all(path, ignored);
    }
}

bool is_open_to_all(const fs::path& folder) {
    return (fs::status(folder).permissions() & fs::perms::others_exec) != fs::perms::none &&
           (folder == folder.root_path() || is_open_to_all(folder.parent_path()));
}

// Root's daemon serves other users, who must reach the folder and name a socket in it.
fs::path choose_parent() {
    constexpr size_t kLongestForSocket = 48;
    const fs::path parent = fs::canonical(fs::temp_directory_path());
    const bool suits =
        ::geteuid() != 0 || (is_open_to_all(parent) && parent.string().size() <= kLongestForSocket);
    return suits ? parent : "/tmp";
}

// Like those of /sys, whatever the umask.
void make_folders(const fs::path& folder) {
    if (fs::exists(folder)) return;
    make_folders(folder.parent_path());
    check(::mkdir(folder.c_str(), 0755), "make " + folder.string());
    ::chmod(folder.c_str(), 0755);
}

void write_content(const std::string& path, int flags, std::string_view content,
                   std::string_view action) {
    const Fd out(check(::open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0600), action));
    ::fchmod(out.get(), 0444);
    check(::write(out.get(), content.data(), content.size()), action);
    if (!(flags & O_CREAT)) check(::ftruncate(out.get(), std::ssize(content)), action);
}

}  // namespace

Sysfs::Sysfs() {
    const fs::path parent = choose_parent();
    remove_abandoned(parent);
    // Until it is locked, a new folder looks abandoned to another daemon that is starting.
    do {
        root_ = (parent / kFolderPrefix).string() + "XXXXXX";
        if (root_.size() >= IBV_SYSFS_PATH_MAX / 2)
            fail(ENAMETOOLONG, "{} is too long a path; set TMPDIR to a shorter one",
                 parent.string());
        check(::mkdtemp(root_.data()) ? 0 : -1, "make a folder in " + parent.string());
        lock_ = open_folder(root_);
        if (lock_ || errno != ENOENT)
            check(TEMP_FAILURE_RETRY(::flock(lock_.get(), LOCK_EX)), "lock " + root_);
    } while (!fs::exists(root_));
    ::fchmod(lock_.get(), 0755);  // like /sys, and the daemon may serve other users
    reserve_ = Fd(::openat(lock_.get(), "reserve", O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
}

Sysfs::~Sysfs() {
    std::error_code ignored;
    fs::remove_all(root_, ignored);
}

void Sysfs::update(std::span<const SysfsDevice> devices) {
    Files files;
    const Folder all(files, root_);
    for (const SysfsDevice& device : devices) {
        const std::string place = "class/infiniband/" + device.name;
        describe_device(all / place, device);
        describe_nodes(all, device);
        const Folder alone = all / "only" / device.name;
        alone.link(place, "../../../../" + place);
        describe_nodes(alone, device);
    }
    failure_.clear();
    for (auto& [path, file] : files) {
        const auto old = files_.find(path);
        try {
            if (old == files_.end() || old->second != file) write(path, file);
        } catch (const std::runtime_error& error) {
            failure_ = error.what();
            file = {};  // unlike any real one
        }
    }
    for (const auto& [path, file] : files_) {
        if (files.contains(path)) continue;
        ::unlink(path.c_str());
        ::rmdir(fs::path(path).parent_path().c_str());  // only if that was its last file
    }
    files_ = std::move(files);
    ::fallocate(reserve_.get(), 0, 0, kSpareBytes);
}

void Sysfs::write(const std::string& path, const File& file) const {
    try {
        replace(path, file);
    } catch (const Error& error) {
        if (error.code() != ENOSPC && error.code() != EDQUOT) throw;
        // A file's own block has room for any content.
        if (!file.is_link && ::chmod(path.c_str(), 0644) == 0)
            return write_content(path, 0, file.content, "write " + path);
        if (!release_reserve()) throw;
        write(path, file);
    }
}

void Sysfs::replace(const std::string& path, const File& file) const {
    const std::string action = "write " + path;
    const std::string temporary = root_ + "/temporary";
    make_folders(fs::path(path).parent_path());
    ::unlink(temporary.c_str());
    if (file.is_link)
        check(::symlink(file.content.c_str(), temporary.c_str()), action);
    else
        write_content(temporary, O_CREAT, file.content, action);
    check(::rename(temporary.c_str(), path.c_str()), action);
}

// Frees one block, if one is left.
bool Sysfs::release_reserve() const {
    struct stat status{};
    return ::fstat(reserve_.get(), &status) == 0 && status.st_size > 0 &&
           ::ftruncate(reserve_.get(), std::max<off_t>(status.st_size - status.st_blksize, 0)) == 0;
}

}  // namespace uroce::server
