// How the daemon reaches the memory of a client process.
#pragma once

#include <memory>
#include <span>

#include "abi/commands.hpp"
#include "base/mapping.hpp"
#include "dma/pin_table.hpp"
#include "dma/process_memory.hpp"
#include "objects/account.hpp"
#include "objects/services.hpp"

namespace uroce::objects {

// One for each process, shared by its contexts, since a mapping takes only one userfaultfd.
class ClientProcess {
public:
    ClientProcess(Services& services, abi::Token id, Account& account, dma::Userfaults events);
    ClientProcess(const ClientProcess&) = delete;
    ~ClientProcess() { services_.processes.erase(id); }

    const abi::Token id;
    dma::PinTable pins;

private:
    Services& services_;
    Account::Claim descriptors_;
    std::optional<EventLoop::Watch> changing_;
};

// One for each process in each context that it uses.
class ClientMemory {
public:
    // Takes the descriptors that abi::Process lists.
    ClientMemory(Services& services, Account& account, const ucred& peer,
                 const abi::Process& request, std::vector<Fd> descriptors);
    ClientMemory(const ClientMemory&) = delete;
    ~ClientMemory() { pins().detach(status()); }

    dma::PinTable& pins() const { return process->pins; }
    abi::MemoryStatus& status() const { return status_.as<abi::MemoryStatus>(); }

    dma::ProcessMemory space;
    std::shared_ptr<ClientProcess> process;
    const Fd status_file = make_shared_memory("uroce-memory", sizeof(abi::MemoryStatus));

private:
    const Mapping status_{status_file.get(), sizeof(abi::MemoryStatus)};
};

}  // namespace uroce::objects
