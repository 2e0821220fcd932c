#include "objects/backing.hpp"

#include "base/pages.hpp"

namespace uroce::objects {

Backing::Backing(const Context& context, const abi::RegisterRegion& request, uint32_t key,
                 const Registrant& registrant)
    : length(request.length), access(request.access) {
    if (request.device_memory) {
        use_device_memory(context, request);
    } else {
        use_process(context, request, key, registrant);
    }
}

void Backing::use_device_memory(const Context& context, const abi::RegisterRegion& request) {
    const auto& memory = device_memory_ = context.get<DeviceMemory>(request.device_memory);
    if (!(request.access & IBV_ACCESS_ZERO_BASED) || (request.access & IBV_ACCESS_ON_DEMAND))
        fail(EINVAL, "device memory needs IBV_ACCESS_ZERO_BASED, and cannot be on demand");
    check_at_most("the offset", request.address, "the device memory's length", memory->length);
    check_at_most("the length", request.length, "what is left of the device memory,",
                  memory->length - request.address);
    start.value = reinterpret_cast<uint64_t>(memory->block.data()) + request.address;
}

// Maps the file into the daemon, so that copies need no system call. If that fails, they go through
// the program's own mapping.
void Backing::try_to_map(const Fd& file, const abi::RegisterRegion& request) try {
    if (!file || !process_->space.is_trusted()) return;
    file_.emplace(file, dma::MappedFile::Range{start.value, request.length, request.file_offset,
                                               (request.access & IBV_ACCESS_LOCAL_WRITE) != 0});
    start.space = &*file_;
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

void Backing::use_process(const Context& context, const abi::RegisterRegion& request, uint32_t key,
                          const Registrant& registrant) {
    process_ = registrant.memory;
    start = {&process_->space, request.alias ? request.alias : request.address};
    if ((request.access & IBV_ACCESS_ON_DEMAND) || request.length == 0) return;
    const Interval pages = pages_of(start.value, request.length);
    if (pages.empty() || pages.size() < request.length)
        fail(EINVAL, "{} bytes at {:#x} are no range of pages", request.length, request.address);
    try_to_map(registrant.file, request);

    const auto explain = [&explanations = context.device.services.explanations,
                          owner = registrant.owner, key,
                          to_program = request.address - start.value](uint64_t address) {
        explanations.add(owner, abi::Blame::program,
                         fmt::format("a write to {:#x} in MR {:#x} went nowhere: that memory was "
                                     "freed or unmapped while it was registered",
                                     address + to_program, key));
    };
    const bool is_out_of_reach = file_ || request.alias;
    is_anonymous = !is_out_of_reach && request.is_anonymous;
    start.pin = &pin.emplace(
        process_->pins(),
        dma::Pin::Setup{*start.space, pages, is_out_of_reach ? Interval() : request.mappings,
                        is_out_of_reach, process_->status(), key >> 8, explain,
                        request.mappings.empty() || request.is_read_only_file});
}

}  // namespace uroce::objects
