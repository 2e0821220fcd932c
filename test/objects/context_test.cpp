// The lives of verbs objects: what holds what, what each costs, and what is left in the end.
#include "fabric/switch.hpp"
#include "objects/ah.hpp"
#include "objects/mr.hpp"
#include "objects/mw.hpp"
#include "objects/qp_handle.hpp"
#include "objects/unresolved.hpp"
#include "support/eal.hpp"
#include "support/errors.hpp"

namespace uroce::objects {
namespace {

using abi::Handle;

// A device with two workers. They are never started, so their calls run on the test's thread.
struct OpenDevice : test::NeedsEal {
    OpenDevice() {
        device.on_change = [] {};
    }

    static std::deque<worker::Worker> two_workers() {
        std::deque<worker::Worker> workers;
        for (const unsigned index : {0, 1}) workers.emplace_back(index, false);
        return workers;
    }
    static addressing::Settings settings() {
        return {.mac = {{2, 0, 0, 0, 0, 1}}, .addresses = {{*wire::Gid::parse("192.0.2.1"), 24}}};
    }
    static ibv_ah_attr vector_to(const char* address) {
        ibv_ah_attr vector{.grh = {.sgid_index = 1}, .is_global = 1, .port_num = 1};
        std::ranges::copy(wire::Gid::parse(address)->bytes, vector.grh.dgid.raw);
        return vector;
    }

    std::unique_ptr<Context> open() {
        return std::make_unique<Context>(device, Owner{1000, 42}, account);
    }
    template <class T, class... Args>
    Handle make(Args&&... args) {
        return context->create<T>(std::forward<Args>(args)...).handle;
    }
    int destroy(Handle handle) const {
        return error_of([&] { context->destroy(handle); });
    }
    abi::CreateQp qp_request(ibv_qp_type type = IBV_QPT_RC) const {
        return {
            .type = type, .pd = pd, .send_cq = cq, .receive_cq = cq, .capacities = {4, 4, 1, 1}};
    }
    QueuePair& pair(Handle qp) const { return context->get<QpHandle>(qp)->pair(); }
    abi::RegisterRegion region_request(Handle memory) const {
        return {.pd = pd,
                .device_memory = memory,
                .access = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_MW_BIND,
                .length = 64};
    }
    void add_rule(const char* rule) { services.faults.add(fault::parse_rule(rule)); }

    const worker::FramePool pool{1023};
    std::deque<worker::Worker> workers = two_workers();
    Services services{pool, workers};
    Device device{services, 0, {}, {fabric::Switch(pool.get(), 2).attach(), "", settings}};
    transport::DeviceTables& tables = device.tables();
    const std::shared_ptr<Account> account = std::make_shared<Account>("process");
    std::unique_ptr<Context> context = open();
    const Handle pd = make<Pd>();
    const Handle cq = make<Cq>(abi::CreateCq{3});
};

size_t objects_held(Account& account, Kind kind) {
    size_t limit = 1;
    while (error_of([&] { account.check_room(info(kind).name, limit); })) ++limit;
    return limit - 1;
}

size_t descriptors_held(Account& account) {
    const size_t share = ::sysconf(_SC_OPEN_MAX) / 2;
    size_t held = 0;
    while (error_of([&] { account.claim_descriptors(share - held); }) == EMFILE) ++held;
    return held;
}

TEST_CASE_METHOD(OpenDevice, "an object cannot be destroyed before those that use it") {
    Handle user = 0;
    std::vector<Handle> used;
    SECTION("a QP") {
        abi::CreateQp request = qp_request();
        request.receive_cq = make<Cq>(abi::CreateCq{1});
        request.srq = make<Srq>(abi::CreateSrq{.pd = make<Pd>(), .attributes = {1}});
        user = make<QpHandle>(request);
        used = {pd, cq, request.receive_cq, request.srq};
    }
    SECTION("an XRC receive QP") {
        used = {make<Xrcd>(Fd(), O_CREAT)};
        user = make<QpHandle>(abi::CreateQp{.type = IBV_QPT_XRC_RECV, .xrcd = used[0]});
    }
    SECTION("an XRC SRQ") {
        used = {pd, make<Xrcd>(Fd(), O_CREAT), cq};
        user = make<Srq>(abi::CreateSrq{pd, used[1], cq, {1}});
    }
    SECTION("a CQ") {
        used = {make<CompletionChannel>()};
        user = make<Cq>(abi::CreateCq{1, used[0]});
    }
    SECTION("a region") {
        used = {make<DeviceMemory>(64), pd};
        user = make<Mr>(region_request(used[0]), Registrant{});
    }
    SECTION("a window") {
        used = {pd};
        user = make<Mw>(abi::AllocWindow{pd, IBV_MW_TYPE_2});
    }
    SECTION("an address handle") {
        used = {pd};
        user = make<Ah>(abi::CreateAh{pd, vector_to("192.0.2.1")});
    }
    for (const Handle handle : used) CHECK(destroy(handle) == EBUSY);
    CHECK(destroy(user) == 0);
    CHECK(destroy(user) == ENOENT);
    for (const Handle handle : used) CHECK(destroy(handle) == 0);
}

TEST_CASE_METHOD(OpenDevice, "a handle names one object of one kind in one context") {
    CHECK(error_of([&] { context->get<Pd>(cq); }) == EINVAL);
    CHECK(error_of([&] { open()->get<Pd>(pd); }) == EINVAL);
    const Handle stale = make<Pd>();
    destroy(stale);
    make<Pd>();
    CHECK(error_of([&] { context->get<Pd>(stale); }) == EINVAL);
}

TEST_CASE_METHOD(OpenDevice, "a QP in a multicast group stays until it is detached") {
    const Handle qp = make<QpHandle>(qp_request(IBV_QPT_UD));
    const wire::Gid group = *wire::Gid::parse("239.0.0.1");
    pair(qp).attach(group);
    pair(qp).attach(group);
    CHECK(destroy(qp) == EBUSY);
    pair(qp).detach(group);
    CHECK(error_of([&] { pair(qp).detach(group); }) == EINVAL);
    CHECK(destroy(qp) == 0);
}

TEST_CASE_METHOD(OpenDevice, "a region with a window bound to it stays as it is") {
    const abi::RegisterRegion request = region_request(make<DeviceMemory>(64));
    Mr& mr = context->create<Mr>(request, Registrant{});
    const Mw& mw = context->create<Mw>(abi::AllocWindow{pd, IBV_MW_TYPE_1});
    const transport::Accessor who{context->get<Pd>(pd)->id};
    REQUIRE(tables.keys.bind(who, {0, 8, mr.key, mw.key, IBV_ACCESS_REMOTE_READ, IBV_MW_TYPE_1},
                             mw.key));
    CHECK(destroy(mr.handle) == EBUSY);
    CHECK(error_of([&] { mr.reregister({mr.handle, request}, {}); }) == EBUSY);
    const uint32_t key = mr.key;
    CHECK(tables.keys.translate(who, key, 0, 64, 0));

    CHECK(destroy(mw.handle) == 0);
    CHECK(destroy(mr.handle) == 0);
    CHECK_FALSE(tables.keys.translate(who, key, 0, 64, 0));
}

TEST_CASE_METHOD(OpenDevice, "reregistering keeps the key, and changes everything or nothing") {
    abi::RegisterRegion request = region_request(make<DeviceMemory>(64));
    Mr& mr = context->create<Mr>(request, Registrant{});
    request.pd = make<Pd>();
    request.length = 65;
    CHECK(error_of([&] { mr.reregister({mr.handle, request}, {}); }) == EINVAL);
    CHECK(tables.keys.translate({context->get<Pd>(pd)->id}, mr.key, 0, 64, 0));

    request.length = 32;
    mr.reregister({mr.handle, request}, {});
    const transport::Accessor who{context->get<Pd>(request.pd)->id};
    CHECK(tables.keys.translate(who, mr.key, 0, 32, 0));
    CHECK_FALSE(tables.keys.translate(who, mr.key, 0, 33, 0));
    CHECK(destroy(pd) == 0);
    CHECK(destroy(request.pd) == EBUSY);
}

TEST_CASE_METHOD(OpenDevice, "an address handle waits for ARP, and outlives its destruction") {
    CHECK_THROWS_AS(make<Ah>(abi::CreateAh{pd, vector_to("192.0.2.2")}), Unresolved);
    CHECK(objects_held(*account, Kind::ah) == 0);

    const Ah& ah = context->create<Ah>(abi::CreateAh{pd, vector_to("192.0.2.1")});
    const uint32_t number = ah.number();
    destroy(ah.handle);
    CHECK(tables.address_handles.find(number));  // for the sends that are still queued
    const auto is_gone = [&] { return !tables.address_handles.find(number); };
    services.loop.run_until(is_gone, Clock::now() + std::chrono::seconds(20));
    CHECK(is_gone());
}

TEST_CASE_METHOD(OpenDevice, "an XRC receive QP lasts as long as any context's handle on it") {
    const Fd file = make_shared_memory("domain", 0);
    auto other = open();
    const auto open_domain = [&](Context& in, int flags) {
        return in.create<Xrcd>(Fd(::dup(file.get())), flags).handle;
    };
    CHECK(error_of([&] { open_domain(*other, 0); }) == EAGAIN);
    const Handle theirs = open_domain(*other, O_CREAT);
    CHECK(error_of([&] { open_domain(*context, O_CREAT | O_EXCL); }) == EINVAL);
    const Handle ours = open_domain(*context, 0);

    const uint32_t qpn =
        other->create<QpHandle>(abi::CreateQp{.type = IBV_QPT_XRC_RECV, .xrcd = theirs})
            .describe()
            .qpn;
    const Handle qp = make<QpHandle>(abi::OpenQp{ours, qpn});
    other.reset();
    CHECK(tables.qps.find(qpn));
    CHECK(destroy(qp) == 0);
    CHECK_FALSE(tables.qps.find(qpn));
    CHECK(error_of([&] { make<QpHandle>(abi::OpenQp{ours, qpn}); }) == EINVAL);
}

TEST_CASE_METHOD(OpenDevice, "QPs take the workers in turn, but stay with their SRQ") {
    abi::CreateQp request = qp_request();
    for (int i = 0; i < 4; ++i) make<QpHandle>(request);
    CHECK(device.qps_on_worker == std::vector<unsigned>{2, 2});
    request.srq = make<Srq>(abi::CreateSrq{.pd = pd, .attributes = {1}});
    for (int i = 0; i < 2; ++i)
        CHECK(pair(make<QpHandle>(request)).qp.engine == context->get<Srq>(request.srq)->worker);
}

TEST_CASE_METHOD(OpenDevice, "a QP that cannot be created costs nothing and holds nothing") {
    const auto place_of_next_ring = [&] {
        const auto qp = context->create<QpHandle>(qp_request()).describe();
        destroy(qp.handle);
        return qp.send_queue.location.offset;
    };
    const uint64_t place = place_of_next_ring();
    abi::CreateQp request = qp_request();
    request.capacities.max_recv_sge = abi::kMaxSges + 1;  // checked once the send queue exists
    CHECK(error_of([&] { make<QpHandle>(request); }) == EINVAL);

    CHECK(objects_held(*account, Kind::qp) == 0);
    CHECK(device.qps.empty());
    CHECK(place_of_next_ring() == place);
    CHECK(destroy(pd) == 0);
    CHECK(destroy(cq) == 0);
}

TEST_CASE_METHOD(OpenDevice, "a limit holds for each context, and destroying makes room") {
    add_rule("limit,max_pd=2");
    const Handle second = make<Pd>();
    CHECK(error_of([&] { make<Pd>(); }) == ENOMEM);
    CHECK(error_of([&] { open()->create<Pd>(); }) == 0);
    destroy(second);
    CHECK(error_of([&] { make<Pd>(); }) == 0);
    CHECK(objects_held(*account, Kind::pd) == 2);
}

TEST_CASE_METHOD(OpenDevice, "device memory runs out, and comes back") {
    const Handle most = make<DeviceMemory>(abi::kMaxDeviceMemory - 8);
    CHECK(error_of([&] { make<DeviceMemory>(9); }) == ENOMEM);
    CHECK(error_of([&] { make<DeviceMemory>(8); }) == 0);
    destroy(most);
    CHECK(error_of([&] { make<DeviceMemory>(9); }) == 0);
}

TEST_CASE_METHOD(OpenDevice, "a context that runs out of descriptors half way gives them back") {
    const size_t held = descriptors_held(*account);
    const size_t share = ::sysconf(_SC_OPEN_MAX) / 2;
    for (size_t left = 0; left < held; ++left) {
        const Account::Claim rest = account->claim_descriptors(share - held - left);
        CHECK(error_of([&] { open(); }) == EMFILE);
    }
    CHECK(descriptors_held(*account) == held);
    CHECK(device.contexts == std::set{context.get()});
}

TEST_CASE_METHOD(OpenDevice, "a context takes its objects with it, and says what was left") {
    const uint32_t key =
        context->create<Mr>(region_request(make<DeviceMemory>(64)), Registrant{}).key;
    const uint32_t ah = context->create<Ah>(abi::CreateAh{pd, vector_to("192.0.2.1")}).number();
    make<CompletionChannel>();
    make<QpHandle>(qp_request());
    QueuePair& member = pair(make<QpHandle>(qp_request(IBV_QPT_UD)));
    const size_t macs = device.stack().macs().size();
    member.attach(*wire::Gid::parse("239.0.0.7"));
    REQUIRE(device.stack().macs().size() == macs + 1);
    const uint32_t qpn = member.qp.number;
    context.reset();

    CHECK_FALSE(tables.qps.find(qpn));
    CHECK_FALSE(tables.keys.find(key >> 8));
    CHECK_FALSE(tables.address_handles.find(ah));
    CHECK(device.stack().macs().size() == macs);
    CHECK(device.qps_on_worker == std::vector<unsigned>{0, 0});
    CHECK(descriptors_held(*account) == 0);
    CHECK(objects_held(*account, Kind::qp) == 0);
    CHECK(services.explanations.recent({1000}).at(0).text ==
          "process 42 left behind 2 QPs, 1 MR, 1 AH, 1 device memory, 1 CQ, 1 completion channel, "
          "1 PD on uroce0");
}

TEST_CASE_METHOD(OpenDevice, "a CQ keeps its entries when resized, or else its size") {
    Cq& queue = *context->get<Cq>(cq);
    queue.resize(7);
    transport::CompletionWriter writer(1);
    for (uint64_t id = 0; id < 5; ++id) writer.add(queue.queue(), {.wr_id = id}, false);
    writer.publish();

    // The first worker's ring, which is empty, has moved by the time that this fails.
    CHECK(error_of([&] { queue.resize(3); }) == EINVAL);
    CHECK(queue.describe().entries == 8);
    CHECK(queue.describe().layout.rings[0].capacity == 8);

    queue.resize(100);
    const abi::RingLayout layout = queue.describe().layout.rings[1];
    const abi::Ring ring(
        context->arena.chunk(layout.location.chunk).mapping.data() + layout.location.offset,
        layout);
    CHECK(ring.header().produced - ring.header().consumed == 5);
    for (uint32_t id = 0; id < 5; ++id) CHECK(wire::load_raw<abi::Cqe>(ring.slot(id)).wr_id == id);
}

TEST_CASE_METHOD(OpenDevice, "destroying a QP says how many of its events the program has read") {
    const Handle qp = make<QpHandle>(qp_request());
    for (int i = 0; i < 3; ++i) {
        pair(qp).modify({.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
        pair(qp).modify({.qp_state = IBV_QPS_INIT, .port_num = 1},
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
        pair(qp).force_error("a test");
    }
    abi::Event event{};
    const auto read_event = [&] {
        return ::recv(context->async_events.program_end(), &event, sizeof event, MSG_DONTWAIT) > 0;
    };
    REQUIRE(read_event());
    CHECK(event.type == IBV_EVENT_QP_FATAL);
    CHECK(context->destroy(qp).async_events == 1);
    CHECK_FALSE(read_event());
}

TEST_CASE("a manager's processes have an account each, and another user's share one") {
    Accounts accounts;
    const auto account = [&](uid_t uid, pid_t pid, bool manages) {
        return accounts.of({pid, uid, 0}, manages);
    };
    CHECK(account(1, 10, true) == account(1, 10, true));
    CHECK(account(1, 10, true) != account(1, 11, true));
    CHECK(account(1, 0, true) != account(1, 0, true));  // from another PID namespace
    CHECK(account(2, 10, false) == account(2, 11, false));
    CHECK(account(2, 10, false) != account(3, 10, false));

    // A user cannot start afresh by reconnecting, while anything of theirs remains.
    const Account::Claim claim = account(2, 10, false)->claim_object("QP");
    CHECK(objects_held(*account(2, 12, false), Kind::qp) == 1);
}

}  // namespace
}  // namespace uroce::objects
