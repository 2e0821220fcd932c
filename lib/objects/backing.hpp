// The bytes behind a memory region: device memory, or a process's pages.
#pragma once

#include <memory>
#include <optional>

#include "dma/mapped_file.hpp"
#include "objects/client_memory.hpp"
#include "objects/device_memory.hpp"

namespace uroce::objects {

// The process that registers a region. After a fork, that need not be the one that opened the
// context.
struct Registrant {
    std::shared_ptr<ClientMemory> memory;
    Owner owner;
    Fd file;  // the shared file that holds the whole range, if there is one
};

class Backing {
public:
    // `key` is the region's.
    Backing(const Context& context, const abi::RegisterRegion& request, uint32_t key,
            const Registrant& registrant);

    // What it was made for.
    const uint64_t length;
    const uint32_t access;

private:
    void use_device_memory(const Context& context, const abi::RegisterRegion& request);
    void use_process(const Context& context, const abi::RegisterRegion& request, uint32_t key,
                     const Registrant& registrant);
    void try_to_map(const Fd& file, const abi::RegisterRegion& request);

    // These outlive the pin.
    std::shared_ptr<DeviceMemory> device_memory_;
    std::shared_ptr<ClientMemory> process_;
    std::optional<dma::MappedFile> file_;

public:
    std::optional<dma::Pin> pin;
    dma::Address start;
    bool is_anonymous = false;
};

}  // namespace uroce::objects
