// Protection domains, regions, windows and device memory.
#include "control/objects.hpp"
#include "control/session.hpp"
#include "memory/mapped_file.hpp"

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
    std::unique_ptr<memory::Key> key;
};

struct Window : KeyOwner {
    static constexpr Kind kKind = Kind::mw;
    explicit Window(Device& device) : KeyOwner(kKind, device) {}
};

struct Region : KeyOwner {
    static constexpr Kind kKind = Kind::mr;
    explicit Region(Device& device) : KeyOwner(kKind, device) {}

    void check_idle() override {
        if (!key->close()) fail(EBUSY, "a memory window is still bound to MR {:#x}", value);
    }

    uint32_t value = 0;
    std::shared_ptr<memory::AddressSpace> space;
    std::shared_ptr<DeviceMemory> device_memory;
    std::shared_ptr<memory::DeadRanges> dead;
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
    // Linux takes an empty region of device memory, since it has no pages to pin for one.
    if (request.length == 0 && request.device_memory) return;
    if (request.length == 0) fail(EINVAL, "the length is 0");
    check_at_most("the length", request.length, "max_mr_size", most);
    if (request.length - 1 > ~request.address || request.length - 1 > ~request.iova)
        fail(EINVAL, "{} bytes at {:#x} run past the end of the address space", request.length,
             request.address);
}

std::shared_ptr<memory::AddressSpace> space_of(Call& call, const abi::RegisterRegion& request) {
    const Fd file = call.take_descriptor();
    if (!file || !call.session.memory->is_trusted()) return call.session.memory;
    try {
        return std::make_shared<memory::MappedFile>(
            file, memory::MappedFile::Range{request.address, request.length, request.file_offset,
                                            (request.access & IBV_ACCESS_LOCAL_WRITE) != 0});
    } catch (const Error&) {
        return call.session.memory;
    }
}

// Gives the region a new key object.
void define(Call& call, Region& region, const abi::RegisterRegion& request,
            std::shared_ptr<memory::DeadRanges> dead = nullptr) {
    Context& context = call.context();
    const uint32_t access = request.access & ~IBV_ACCESS_OPTIONAL_RANGE;
    check_region(request, access, context.device.limits().max_mr_size);
    auto pd = context.get<Pd>(request.pd);
    auto device_memory = context.get_if_set<DeviceMemory>(request.device_memory);
    std::shared_ptr<memory::AddressSpace> space = space_of(call, request);
    memory::Grant grant{.start = {space.get(), request.address},
                        .iova = access & IBV_ACCESS_ZERO_BASED ? 0 : request.iova,
                        .length = request.length,
                        .access = access,
                        .key = region.value,
                        .takes_carried_payloads = !request.in_file};
    if (device_memory) {
        if (!(access & IBV_ACCESS_ZERO_BASED) || (access & IBV_ACCESS_ON_DEMAND))
            fail(EINVAL, "device memory needs IBV_ACCESS_ZERO_BASED, and cannot be on demand");
        check_at_most("the offset", request.address, "the device memory's length",
                      device_memory->length);
        check_at_most("the length", request.length, "what is left of the device memory,",
                      device_memory->length - request.address);
        grant.start = {nullptr,
                       reinterpret_cast<uint64_t>(device_memory->block.data()) + request.address};
    }

    auto key = std::make_unique<memory::Key>(memory::KeyKind::region, pd->id, grant);
    key->set_dead_ranges(dead.get());
    if (region.key) region.check_idle();
    context.device.tables().keys.insert(*key);
    if (region.key) context.device.services.await_workers();
    std::swap(region.key, key);
    region.dead = std::move(dead);
    region.pd = std::move(pd);
    region.space = std::move(space);
    region.device_memory = std::move(device_memory);
}

}  // namespace

abi::Created handle(Call& call, const abi::AllocPd& /*request*/) {
    static uint64_t last_id = 0;
    call.context().check_room(Kind::pd);
    return {call.context().add(std::make_shared<Pd>(memory::PdId{++last_id}))};
}

abi::Keyed handle(Call& call, const abi::RegisterRegion& request) {
    Context& context = call.context();
    context.check_room(Kind::mr);
    const auto region = std::make_shared<Region>(context.device);
    region->value = new_key(context.device);
    define(call, *region, request);
    return {context.add(region), region->value};
}

abi::ReregisterRegion::Reply handle(Call& call, const abi::ReregisterRegion& request) {
    const auto region = call.context().get<Region>(request.region);
    define(call, *region, request.attributes, request.same_memory ? region->dead : nullptr);
    return {};
}

abi::ForgetMemory::Reply handle(Call& call, const abi::ForgetMemory& request) {
    const auto region = call.context().get<Region>(request.region);
    if (request.length == 0 || request.length > ~request.address)
        fail(EINVAL, "{} bytes at {:#x} are no range of memory", request.length, request.address);
    auto dead = std::make_shared<memory::DeadRanges>();
    if (region->dead) *dead = *region->dead;
    dead->add(request.address, request.address + request.length);
    region->key->set_dead_ranges(dead.get());
    region->device.services.await_workers();
    region->dead = std::move(dead);
    return {};
}

abi::Locate::Reply handle(Call& call, const abi::Locate& request) {
    const Context& context = call.context();
    const ibv_sge& range = request.range;
    const memory::Translation found = context.device.tables().keys.translate(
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
    window->key = std::make_unique<memory::Key>(memory::KeyKind(request.type), window->pd->id,
                                                memory::Grant{.key = key});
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
