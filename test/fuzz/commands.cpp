// Two clients give a running daemon any commands, and scribble on the memory that it shares with
// them. A third client's objects stay as they were, and the two leave nothing behind.
#include <fcntl.h>
#include <poll.h>
#include <rte_eal.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>

#include "abi/cm_commands.hpp"
#include "input.hpp"
#include "objects/context.hpp"
#include "server/server.hpp"

using namespace uroce;
using namespace uroce::test;

namespace {

class Nowhere final : public worker::Port {
public:
    unsigned queues() const override { return 1; }
    size_t receive(unsigned /*queue*/, std::span<rte_mbuf*> /*frames*/) override { return 0; }
    size_t transmit(unsigned /*queue*/, std::span<rte_mbuf*> frames) override {
        worker::free_frames(frames);
        return frames.size();
    }
    bool is_internal() const override { return true; }
    Link link() override { return {.up = true}; }
};

constexpr wire::Mac kMac{{2, 0, 0, 0, 0, 1}};

// The clients' memory is the fuzzer's own, so whatever they may write lies in here.
std::array<uint8_t, 4096> scratch;
uint64_t scratch_address() { return reinterpret_cast<uint64_t>(scratch.data()); }

class Daemon {
public:
    Daemon() {
        for (worker::Worker& worker : workers_) threads_.emplace_back([&] { worker.run(false); });
        threads_.emplace_back([this] { server.run(); });
    }
    Daemon(const Daemon&) = delete;
    ~Daemon() {
        services_.loop.post([this] { services_.loop.stop(); });
        threads_.pop_back();
        for (worker::Worker& worker : workers_) worker.stop();
    }

    // On the control plane's thread.
    bool holds(const std::function<bool()>& claim) {
        std::promise<bool> answer;
        services_.loop.post([&] { answer.set_value(claim()); });
        return answer.get_future().get();
    }

    const std::string socket = fmt::format("@uroce/fuzz/{}", ::getpid());

private:
    static std::deque<worker::Worker> two_workers() {
        std::deque<worker::Worker> workers;
        while (workers.size() < 2) workers.emplace_back(workers.size(), false);
        return workers;
    }
    static std::vector<objects::Attachment> one_port() {
        std::vector<objects::Attachment> ports;
        ports.push_back({std::make_unique<Nowhere>(), "nowhere",
                         [] { return addressing::Settings{.mac = kMac}; }});
        return ports;
    }

    const worker::FramePool pool_{4096};
    std::deque<worker::Worker> workers_ = two_workers();
    objects::Services services_{pool_, workers_};

public:
    server::Server server{services_, {}, one_port(), {abi::listen_on(socket)}};

private:
    std::vector<std::jthread> threads_;
};

template <class Command>
typename Command::Reply open_device(const Fd& socket, Command command,
                                    std::vector<Fd>* received = nullptr) {
    const Fd memory(::open("/proc/self/mem", O_RDWR));
    command.process.probe_address = scratch_address();
    return abi::call(socket.get(), command, std::array{memory.get()}, received);
}

class Client {
public:
    explicit Client(const Daemon& daemon) : socket_(abi::connect_to(daemon.socket)) {}

    // False once the daemon has ended the connection, or waits for a neighbour.
    bool step(Input& input, const Client& other) {
        using namespace abi;
        const auto handle = [&] { return input.mostly(input.below(8)); };
        const auto small = [&] { return input.mostly(input.below(9)); };
        const auto region = [&] {
            return RegisterRegion{handle(),
                                  input.pick({0U, 0U, handle()}),
                                  input.mostly(input.below(128)),
                                  small(),
                                  small(),
                                  small()};
        };
        switch (input.below(31)) {
        case 0: return give(input, AllocPd{});
        case 1: return give(input, region());
        case 2: return give(input, ReregisterRegion{handle(), region(), input.flag()});
        case 3:
            return give(input,
                        BeginChange{{scratch_address(), scratch_address() + 4096 * small()}});
        case 4: return give(input, Locate{handle(), {small(), small(), key_}});
        case 5: return give(input, AllocWindow{handle(), small()});
        case 6: return give(input, AllocDeviceMemory{small()});
        case 7: return give(input, OpenXrcd{input.pick({O_CREAT, 0, O_CREAT | O_EXCL})});
        case 8: return give(input, CreateChannel{});
        case 9: return give(input, CreateCq{small(), handle()});
        case 10: return give(input, ResizeCq{handle(), small()});
        case 11:
            return give(input,
                        CreateSrq{handle(), handle(), handle(), {small(), small(), small()}});
        case 12: return give(input, ModifySrq{handle(), small(), {small(), small(), small()}});
        case 13:
            return give(input, CreateQp{input.below(11),
                                        handle(),
                                        handle(),
                                        handle(),
                                        handle(),
                                        handle(),
                                        {small(), small(), small(), small(), small()}});
        case 14: return give(input, OpenQp{handle(), input.pick({qpn_, other.qpn_})});
        case 15: return give(input, next_state(input, handle(), input.pick({qpn_, other.qpn_})));
        case 16: return give(input, QueryQp{handle()});
        case 17: return give(input, CreateAh{handle(), to_ourselves()});
        case 18: return give(input, ChangeMembership{handle(), input.flag(), {{0xff, 0x0e}}});
        case 19: return give(input, Destroy{handle()});
        case 20:
            return give(input, JoinContext{other.token_, {.probe_address = scratch_address()}});
        case 21: return give(input, OpenCmChannel{});
        case 22: return give(input, CmCommand{input.below(26)});
        case 23: return input.flag() ? give(input, Report{}) : give(input, Follow{});
        case 24:
            return input.flag()
                       ? give(input, CloseContext{})
                       : give(input, OpenDevice{.process = {.probe_address = scratch_address()}});
        case 25: return give_noise(input);
        case 26: return give(input, Scatter{{scratch_address() + small(), key_ >> 8}, small()});
        case 27: return give(input, YieldUserfaults{{small(), small()}});
        case 28: return give(input, AliasRegion{handle(), {small(), small()}, small()});
        default: return scribble(input);
        }
    }

    // Has one of most things, with the handles 1 to 5.
    void furnish(ibv_qp_type type) {
        const int socket = socket_.get();
        const auto opened = open_device(socket_, abi::OpenDevice{});
        token_ = opened.token;
        std::vector<Fd> files;
        const uint64_t size = abi::call(socket, abi::MapChunk{}, {}, &files).size;
        shared_ = Mapping(files.at(0).get(), size);
        queues_start_ = opened.workers * sizeof(abi::Doorbell);
        const abi::Handle pd = abi::call(socket, abi::AllocPd{}).handle;
        const abi::Handle cq = abi::call(socket, abi::CreateCq{4}).handle;
        key_ = abi::call(socket, abi::RegisterRegion{pd, 0, IBV_ACCESS_LOCAL_WRITE,
                                                     scratch_address(), scratch.size()})
                   .key;
        abi::call(socket, abi::CreateSrq{.pd = pd, .attributes = {4, 1}});
        const auto created = abi::call(socket, abi::CreateQp{type, pd, 0, cq, cq, 0, {4, 4, 1, 1}});
        qpn_ = created.qpn;
        qp_ = created.handle;
    }
    bool is_untouched() const {
        return abi::call(socket_.get(), abi::QueryQp{qp_}).qp_state == IBV_QPS_RESET;
    }

private:
    static ibv_ah_attr to_ourselves() {
        ibv_ah_attr address{.is_global = 1, .port_num = 1};
        std::ranges::copy(wire::Gid::link_local(kMac).bytes, address.grh.dgid.raw);
        return address;
    }

    // The masks suit RC.
    static abi::ModifyQp next_state(Input& input, abi::Handle qp, uint32_t peer) {
        constexpr std::array<uint32_t, 7> kMasks{
            0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                IBV_QP_MAX_QP_RD_ATOMIC};
        const uint32_t state = input.below(kMasks.size());
        return {qp,
                IBV_QP_STATE | kMasks.at(state),
                {.qp_state = ibv_qp_state(state),
                 .path_mtu = IBV_MTU_256,
                 .dest_qp_num = peer,
                 .ah_attr = to_ourselves(),
                 .port_num = 1}};
    }

    static void confine(abi::RegisterRegion& region) {
        if (region.device_memory || !(region.access & IBV_ACCESS_LOCAL_WRITE)) return;
        region.address = scratch_address() + region.address % (scratch.size() / 2);
        region.length %= scratch.size() / 2;
    }

    template <class Command>
    bool give(Input& input, Command command) {
        const auto bytes = std::as_writable_bytes(std::span(&command, 1));
        while (input.below(4) == 3)
            bytes[input.below(bytes.size())] = std::byte{input.any<uint8_t>()};
        if constexpr (Command::kOp == abi::Op::register_region) confine(command);
        if constexpr (Command::kOp == abi::Op::reregister_region) confine(command.attributes);
        return send(input, Command::kOp, bytes);
    }

    // Shorter than a command that registers memory, or that changes the device for later runs.
    bool give_noise(Input& input) {
        const std::vector<uint8_t> bytes = input.bytes(16);
        abi::Op op{input.mostly(input.below(40))};
        // A Hold rightly keeps its session until the process ends, which this one never does.
        if (op == abi::Op::hold) op = abi::Op::list_devices;
        return send(input, op, std::as_bytes(std::span(bytes)));
    }

    bool send(Input& input, abi::Op op, std::span<const std::byte> body) try {
        std::vector<int> sent;
        while (sent.size() < 2 && input.flag())
            sent.push_back(
                descriptors_[descriptors_.size() - 1 - input.below(descriptors_.size())].get());
        abi::send_message(socket_.get(), static_cast<uint32_t>(op), body, sent);
        pollfd reply{socket_.get(), POLLIN};
        if (::poll(&reply, 1, 50) != 1) return false;
        abi::Message answer = abi::receive_message(socket_.get());
        require(answer.header.code != EIO, "each failure is one that the daemon foresaw");
        std::ranges::move(answer.descriptors, std::back_inserter(descriptors_));
        if (op == abi::Op::create_qp && answer.header.code == 0)
            std::memcpy(&qpn_, &answer.body[offsetof(abi::CreateQp::Reply, qpn)], sizeof qpn_);
        return true;
    } catch (const Error&) {
        return false;
    }

    bool scribble(Input& input) const {
        std::ranges::copy(input.bytes(8), shared_.data() + queues_start_ + 4 * input.below(2048));
        auto* doorbells = reinterpret_cast<abi::Doorbell*>(shared_.data());
        doorbells[input.below(2)].ring_needs_wake(input.mostly(qpn_));
        return true;
    }

    static std::vector<Fd> first_descriptors() {
        std::vector<Fd> files;
        for (const char* path : {"/dev/null", "/proc/self/mem"})
            files.emplace_back(::open(path, O_RDWR));
        return files;
    }

    Fd socket_;
    std::vector<Fd> descriptors_ = first_descriptors();
    abi::Token token_{};
    Mapping shared_;
    size_t queues_start_ = 0;
    uint32_t key_ = 0;
    uint32_t qpn_ = 0;
    abi::Handle qp_ = 0;
};

void start_dpdk() {
    static std::array words{std::string("fuzz"),        std::string("--no-huge"),
                            std::string("-m128"),       std::string("--no-pci"),
                            std::string("--no-shconf"), std::string("--no-telemetry")};
    std::array<char*, words.size() + 1> arguments{};
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    cpu_set_t all_cpus;
    ::sched_getaffinity(0, sizeof all_cpus, &all_cpus);
    require(rte_eal_init(words.size(), arguments.data()) >= 0, "DPDK starts");
    ::sched_setaffinity(0, sizeof all_cpus, &all_cpus);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static Daemon daemon = (start_dpdk(), Daemon());
    static const Client bystander = [] {
        Client client(daemon);
        client.furnish(IBV_QPT_RC);
        return client;
    }();
    {
        Input input(data, size);
        std::array clients{Client(daemon), Client(daemon)};
        for (Client& client : clients)
            client.furnish(input.pick({IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_UC}));
        for (bool going = true; going && input;) {
            const bool which = input.flag();
            going = clients[which].step(input, clients[!which]);
        }
    }
    // libFuzzer's timeout reports a session that never ends.
    server::Server& server = daemon.server;
    while (!daemon.holds(
        [&] { return server.sessions.size() == 1 && server.cm->census().channels == 0; })) {
    }
    require(daemon.holds([&] {
        return server.devices[0].contexts.size() == 1 && server.devices[0].qps.size() == 1;
    }),
            "the clients leave nothing behind");
    require(bystander.is_untouched(), "the bystander's QP is as it was");
    return 0;
}
