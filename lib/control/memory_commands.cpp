// Protection domains, regions, windows and device memory.
#include "base/pages.hpp"
#include "control/objects.hpp"
#include "control/session.hpp"
#include "dma/mapped_file.hpp"

namespace uroce::control {
namespace {

constexpr uint32_t kKnownAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                  IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |
                                  IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB;

struct DeviceMemory : Object {
    static constexpr Kind kKind = Kind::dm;
    DeviceMemory(Context& context, uint64_t length)
        : Object(kKind), context(context), length(length), block(context.arena, length) {
        context.device_memory_used += length;
    }
    ~DeviceMemory() override { context.device_memory_used -= length; }

    Context& context;
    const uint64_t length;
    Arena::Block block;
};

// What regions and windows have in common.
struct KeyOwner : Object {
    KeyOwner(Kind kind, Device& device) : Object(kind), device(device) {}

    void retire(abi::Destroy::Reply& /*reply*/) override {
        device.tables().keys.erase(key->number);
        device.services.await_workers();
    }
    void abandon(EndingQps& /*qps*/) override { device.tables().keys.erase(key->number); }

    Device& device;
    std::shared_ptr<Pd> pd;
    std::unique_ptr<transport::Key> key;
};

struct Window : KeyOwner {
    static constexpr Kind kKind = Kind::mw;
    explicit Window(Device& device) : KeyOwner(kKind, device) {}
};

// The bytes behind a region.
struct Backing {
    std::shared_ptr<DeviceMemory> device_memory;
    std::shared_ptr<ClientMemory> process;
    std::optional<dma::MappedFile> file;
    std::optional<dma::Pin> pin;
    dma::Address start;
    bool is_anonymous = false;
    // What it was made for.
    uint64_t length = 0;
    uint32_t access = 0;
};

struct Region : KeyOwner {
    static constexpr Kind kKind = Kind::mr;
    explicit Region(Device& device) : KeyOwner(kKind, device) {}

    void check_idle() override {
        if (!key->close()) fail(EBUSY, "a memory window is still bound to MR {:#x}", value);
    }

    uint32_t value = 0;
    std::shared_ptr<Backing> backing;
};

// The low byte varies too, so that a key that is off by one finds nothing.
uint32_t new_key(Device& device) {
    const uint32_t number = device.tables().keys.next_number();
    return number << 8 | (number * 0x9e3779b1) >> 24;
}

void check_region(const abi::RegisterRegion& request, uint32_t access, uint64_t most) {
    if (access & ~kKnownAccess)
        fail(EINVAL, "access has unknown bits {:#x}", access & ~kKnownAccess);
    if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
        !(access & IBV_ACCESS_LOCAL_WRITE))
        fail(EINVAL, "remote write or atomic access needs IBV_ACCESS_LOCAL_WRITE as well");
    // Linux refuses only a span of no pages, and has none to pin for device memory.
    if (request.length == 0 && (request.device_memory || request.address % ::getpagesize() != 0))
        return;
    if (request.length == 0) fail(EINVAL, "the length is 0");
    check_at_most("the length", request.length, "max_mr_size", most);
    if (request.length - 1 > ~request.address || request.length - 1 > ~request.iova)
        fail(EINVAL, "{} bytes at {:#x} run past the end of the address space", request.length,
             request.address);
}

void back_by_device_memory(Backing& backing, const Context& context,
                           const abi::RegisterRegion& request) {
    const auto& memory = backing.device_memory = context.get<DeviceMemory>(request.device_memory);
    if (!(request.access & IBV_ACCESS_ZERO_BASED) || (request.access & IBV_ACCESS_ON_DEMAND))
        fail(EINVAL, "device memory needs IBV_ACCESS_ZERO_BASED, and cannot be on demand");
    check_at_most("the offset", request.address, "the device memory's length", memory->length);
    check_at_most("the length", request.length, "what is left of the device memory,",
                  memory->length - request.address);
    backing.start.address = reinterpret_cast<uint64_t>(memory->block.data()) + request.address;
}

// Without it, the program's own mapping of the file serves.
void try_to_map(Backing& backing, const Fd& file, const abi::RegisterRegion& request) try {
    if (!file || !backing.process->space.is_trusted()) return;
    backing.file.emplace(
        file, dma::MappedFile::Range{backing.start.address, request.length, request.file_offset,
                                     (request.access & IBV_ACCESS_LOCAL_WRITE) != 0});
    backing.start.space = &*backing.file;
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

void back_by_process(Backing& backing, Call& call, const abi::RegisterRegion& request,
                     uint32_t key) {
    ClientMemory& process = call.memory();
    backing.process = call.session.memory;
    backing.start = {&process.space, request.alias ? request.alias : request.address};
    if ((request.access & IBV_ACCESS_ON_DEMAND) || request.length == 0) return;
    const Interval pages = pages_of(backing.start.address, request.length);
    if (pages.empty() || pages.size() < request.length)
        fail(EINVAL, "{} bytes at {:#x} are no range of pages", request.length, request.address);
    try_to_map(backing, call.take_descriptor(), request);

    const auto explain = [&explanations = call.context().device.services.explanations,
                          owner = call.session.owner(), key,
                          to_program = request.address - backing.start.address](uint64_t address) {
        explanations.add(owner, abi::Blame::program,
                         fmt::format("a write to {:#x} in MR {:#x} went nowhere: that memory was "
                                     "freed or unmapped while it was registered",
                                     address + to_program, key));
    };
    const bool is_out_of_reach = backing.file || request.alias;
    backing.is_anonymous = !is_out_of_reach && request.is_anonymous;
    backing.start.pin = &backing.pin.emplace(
        process.pins(), dma::Pin::Setup{*backing.start.space, pages,
                                        is_out_of_reach ? Interval() : request.mappings,
                                        is_out_of_reach, process.status(), key >> 8, explain,
                                        request.mappings.empty() || request.is_read_only_file});
}

// Gives the region a new key object and, unless it keeps its pages, a new backing.
void define(Call& call, Region& region, const abi::RegisterRegion& request, bool same_pages) {
    Context& context = call.context();
    const uint32_t access = request.access & ~IBV_ACCESS_OPTIONAL_RANGE;
    check_region(request, access, context.device.limits().max_mr_size);
    auto pd = context.get<Pd>(request.pd);
    std::shared_ptr<Backing> backing = region.backing;
    if (same_pages) {
        if (request.length != backing->length ||
            (access & IBV_ACCESS_LOCAL_WRITE & ~backing->access))
            fail(EINVAL, "a new length, or the right to write, needs new pages");
    } else {
        backing = std::make_shared<Backing>();
        backing->length = request.length;
        backing->access = access;
        request.device_memory ? back_by_device_memory(*backing, context, request)
                              : back_by_process(*backing, call, request, region.value);
    }
    const uint64_t end = backing->start.address + request.length;
    auto key = std::make_unique<transport::Key>(
        transport::KeyKind::region, pd->id,
        transport::Grant{.start = backing->start,
                         .iova = access & IBV_ACCESS_ZERO_BASED ? 0 : request.iova,
                         .length = request.length,
                         .access = access,
                         .key = region.value,
                         .scatters_to_cqe = backing->is_anonymous &&
                                            end >> abi::ScatterTarget::kAddressBits == 0});
    if (region.key) region.check_idle();
    context.device.tables().keys.insert(*key);
    if (region.key) context.device.services.await_workers();
    region.key = std::move(key);
    region.pd = std::move(pd);
    region.backing = std::move(backing);
    if (region.backing->pin) region.backing->pin->publish_state();
}

}  // namespace

abi::Created handle(Call& call, const abi::AllocPd& /*request*/) {
    static uint64_t last_id = 0;
    call.context().check_room(Kind::pd);
    return {call.context().add(std::make_shared<Pd>(transport::PdId{++last_id}))};
}

abi::Keyed handle(Call& call, const abi::RegisterRegion& request) {
    Context& context = call.context();
    context.check_room(Kind::mr);
    const auto region = std::make_shared<Region>(context.device);
    region->value = new_key(context.device);
    define(call, *region, request, false);
    return {context.add(region), region->value};
}

abi::ReregisterRegion::Reply handle(Call& call, const abi::ReregisterRegion& request) {
    const auto region = call.context().get<Region>(request.region);
    define(call, *region, request.attributes, request.same_pages);
    return {};
}

abi::Empty handle(Call& call, const abi::AliasRegion& request) {
    std::optional<dma::Pin>& pin = call.context().get<Region>(request.region)->backing->pin;
    if (!pin || request.pages.size() > ~request.alias || !pin->move(request.pages, request.alias))
        fail(EINVAL, "those pages of the region can have no alias");
    return {};
}

abi::BeginChange::Reply handle(Call& call, const abi::BeginChange& request) {
    const ClientMemory& memory = call.memory();
    const Interval pages{page_start(request.pages.from), page_start(request.pages.to)};
    if (pages.empty()) fail(EINVAL, "the change has no pages");
    return {memory.pins().begin_change(memory.status(), pages, request.discards)};
}

abi::Empty handle(Call& call, const abi::YieldUserfaults& request) {
    call.memory().pins().yield_userfaults(request.pages);
    return {};
}

abi::Empty handle(Call& call, const abi::Scatter& request) {
    const transport::Key* key = call.context().device.tables().keys.find(request.target.region);
    if (!key || key->is_window() || !key->scatters_to_cqe()) return {};
    const transport::Grant& grant = key->grant();
    const uint64_t offset = request.target.address - grant.start.address;
    std::array payload = std::to_array(request.payload);
    if (grant.start.pin->belongs_to(call.memory().status()) && request.length <= payload.size() &&
        offset <= grant.length && request.length <= grant.length - offset)
        grant.start.pin->transfer(dma::Direction::write, request.target.address,
                                  std::span(payload).first(request.length));
    return {};
}

abi::Locate::Reply handle(Call& call, const abi::Locate& request) {
    const Context& context = call.context();
    const ibv_sge& range = request.range;
    const transport::Translation found = context.device.tables().keys.translate(
        {context.get<Pd>(request.pd)->id}, range.lkey, range.addr, range.length,
        request.for_writing ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!found)
        fail(EFAULT, "lkey {:#x} does not give this PD that access to {} bytes at {:#x}",
             range.lkey, range.length, range.addr);
    if (!found.on_demand) fail(EINVAL, "MR {:#x} lacks IBV_ACCESS_ON_DEMAND", range.lkey);
    return {found.place.address};
}

abi::Keyed handle(Call& call, const abi::AllocWindow& request) {
    Context& context = call.context();
    if (request.type != IBV_MW_TYPE_1 && request.type != IBV_MW_TYPE_2)
        fail(EINVAL, "{} is not a type of memory window", request.type);
    context.check_room(Kind::mw);
    const auto window = std::make_shared<Window>(context.device);
    const uint32_t key = new_key(context.device);
    window->pd = context.get<Pd>(request.pd);
    window->key = std::make_unique<transport::Key>(transport::KeyKind(request.type), window->pd->id,
                                                   transport::Grant{.key = key});
    const abi::Handle handle = context.add(window);
    context.device.tables().keys.insert(*window->key);
    return {handle, key};
}

abi::AllocDeviceMemory::Reply handle(Call& call, const abi::AllocDeviceMemory& request) {
    Context& context = call.context();
    if (request.length == 0) fail(EINVAL, "the length is 0");
    check_at_most("the length", request.length, "max_dm_size", abi::kMaxDeviceMemory);
    if (context.device_memory_used + request.length > abi::kMaxDeviceMemory)
        fail(ENOMEM, "only {} bytes of device memory are left",
             abi::kMaxDeviceMemory - context.device_memory_used);
    context.check_room(Kind::dm);
    const auto memory = std::make_shared<DeviceMemory>(context, request.length);
    return {context.add(memory), memory->block.location()};
}

}  // namespace uroce::control
