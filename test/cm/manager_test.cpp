#include <infiniband/sa.h>

#include "abi/flush.hpp"
#include "cm/network.hpp"
#include "support/catch.hpp"
#include "support/errors.hpp"

namespace uroce::cm::test {
namespace {

constexpr uint16_t kPort = 7174;
using enum EventType;

std::string text(const sockaddr_in6& address) { return Endpoint::from(address).to_string(); }

struct Fixture : Network {
    Event await(Program& program, EventType type) {
        for (const Time limit = link.now + 10min; !program.has_events() && step(limit);) {
        }
        REQUIRE(program.has_events());
        const Event event = program.event();
        REQUIRE(EventType{event.event} == type);
        return event;
    }
    uint32_t listen(const char* ip = "0.0.0.0", uint32_t backlog = 0) {
        return server.listen(server.bind(server.create(), ip, kPort), backlog);
    }
    uint32_t find_way(Program& from, uint32_t id, const char* ip = "192.0.2.2") {
        from.resolve(id, ip, kPort);
        await(from, address_resolved);
        from.route(id);
        await(from, route_resolved);
        return id;
    }
    uint32_t request(const char* ip = "192.0.2.2", rdma_ucm_conn_param parameters = {}) {
        const uint32_t id = find_way(client, client.create(), ip);
        client.connect(id, parameters);
        return id;
    }
    // Returns the server's id.
    uint32_t complete(uint32_t active) {
        const uint32_t passive = await(server, connect_request).id;
        server.accept(passive);
        await(client, connect_response);
        client.accept(active);
        await(server, established);
        return passive;
    }
    void check_nothing_is_left() {
        run(10min);
        for (const Machine* machine : {&a, &b}) {
            const Census census = machine->manager.census();
            CHECK(census.channels + census.ids + census.memberships == 0);
            CHECK(census.connections + census.time_wait == 0);
            CHECK(machine->manager.next_deadline() == kNever);
        }
    }
};

#define CM_TEST(name) TEST_CASE_METHOD(Fixture, name)

CM_TEST("both ends of a connection agree on its QPs") {
    const auto [ip, gid_index] = GENERATE(std::pair("192.0.2.2", 1), std::pair("2001:db8::2", 2),
                                          std::pair("198.51.100.2", 3));
    listen("::");
    a.mtu = wire::Mtu(3);
    const uint32_t active = client.create();
    client.set(active, RDMA_OPTION_ID_TOS, uint8_t{0x68});
    client.set(active, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{12});
    find_way(client, active, ip);
    client.connect(active, {.qp_num = 100,
                            .private_data = "hello",
                            .private_data_len = 5,
                            .responder_resources = 4,
                            .initiator_depth = 8,
                            .retry_count = 5,
                            .rnr_retry_count = 6});

    const Event asked = await(server, connect_request);
    CHECK(asked.param.conn.private_data_len == 56);
    CHECK(std::memcmp(asked.param.conn.private_data, "hello", 6) == 0);
    CHECK(asked.param.conn.responder_resources == 8);
    CHECK(asked.param.conn.initiator_depth == 4);
    const uint32_t passive = asked.id;
    CHECK(text(server.query(passive).src_addr) == text(address(ip, kPort)));
    CHECK(text(server.query(passive).dst_addr) == text(client.query(active).src_addr));
    server.accept(passive, {.qp_num = 200,
                            .private_data = "world",
                            .private_data_len = 5,
                            .responder_resources = 2,
                            .rnr_retry_count = 3});
    CHECK(std::memcmp(await(client, connect_response).param.conn.private_data, "world", 6) == 0);

    const auto our_rtr = client.qp(active, IBV_QPS_RTR);
    const auto our_rts = client.qp(active, IBV_QPS_RTS);
    const auto their_rtr = server.qp(passive, IBV_QPS_RTR);
    const auto their_rts = server.qp(passive, IBV_QPS_RTS);
    CHECK(our_rtr.dest_qp_num == 200);
    CHECK(their_rtr.dest_qp_num == 100);
    CHECK(our_rtr.rq_psn == their_rts.sq_psn);
    CHECK(our_rts.sq_psn == their_rtr.rq_psn);
    CHECK(our_rts.max_rd_atomic == 2);
    CHECK(our_rtr.max_dest_rd_atomic == 0);
    CHECK(our_rts.timeout == 12);
    CHECK(their_rts.timeout == 15);
    CHECK(our_rts.rnr_retry == 3);
    CHECK(their_rts.rnr_retry == 6);
    CHECK(client.qp(active, IBV_QPS_INIT).qp_access_flags == IBV_ACCESS_REMOTE_WRITE);
    CHECK(server.qp(passive, IBV_QPS_INIT).qp_access_flags & IBV_ACCESS_REMOTE_READ);
    CHECK(server.qp(passive, IBV_QPS_INIT).qp_access_flags & abi::kAccessFlushGlobal);
    for (const auto& [rtr, rts] : {std::pair(our_rtr, our_rts), std::pair(their_rtr, their_rts)}) {
        CHECK(rtr.path_mtu == IBV_MTU_1024);
        CHECK(rtr.ah_attr.grh.sgid_index == gid_index);
        CHECK(rtr.ah_attr.grh.traffic_class == 0x68);
        CHECK(rtr.ah_attr.grh.flow_label == our_rtr.ah_attr.grh.flow_label);
        CHECK(rtr.ah_attr.sl == 2);
        CHECK(rts.retry_cnt == 5);
    }

    client.accept(active);
    await(server, established);
    client.disconnect(active);
    await(server, disconnected);
    server.disconnect(passive);
    CHECK(await(client, disconnected).status == 0);
    await(client, time_wait_exit);
    CHECK(client.destroy(active) == 5);
    CHECK(server.destroy(passive) == 2);
}

CM_TEST("ports are shared by Linux's rules") {
    const auto bind = [&](const char* ip, std::optional<uint32_t> option = {}) {
        const uint32_t id = server.create();
        if (option) server.set(id, *option, 1);
        return server.bind(id, ip, kPort);
    };
    SECTION("two addresses, and two port spaces") {
        const uint32_t first = bind("192.0.2.2");
        bind("198.51.100.2");
        server.bind(server.create(RDMA_PS_UDP), "192.0.2.2", kPort);
        CHECK(error_of([&] { bind("192.0.2.2"); }) == EADDRINUSE);
        CHECK(error_of([&] { bind("0.0.0.0"); }) == EADDRNOTAVAIL);
        server.destroy(first);
        CHECK_NOTHROW(bind("192.0.2.2"));
    }
    SECTION("two families") {
        bind("0.0.0.0");
        CHECK(error_of([&] { bind("::"); }) == EADDRNOTAVAIL);
        server.listen(bind("::", RDMA_OPTION_ID_AFONLY));
        request();
        CHECK(await(client, rejected).status == 28);
    }
    SECTION("reuse lasts until one listens") {
        const uint32_t first = bind("192.0.2.2", RDMA_OPTION_ID_REUSEADDR);
        const uint32_t second = bind("192.0.2.2", RDMA_OPTION_ID_REUSEADDR);
        CHECK(error_of([&] { server.listen(first); }) == EADDRINUSE);
        server.destroy(second);
        server.listen(first);
        CHECK(error_of([&] { bind("192.0.2.2", RDMA_OPTION_ID_REUSEADDR); }) == EADDRINUSE);
    }
    SECTION("a foreign address") {
        CHECK(error_of([&] { bind("192.0.2.1"); }) == EADDRNOTAVAIL);
    }
    SECTION("an address of the host that no device has") {
        CHECK(error_of([&] { bind("203.0.113.7"); }) == ENODEV);
    }
    SECTION("port 0") {
        std::set<std::string> taken;
        for (int i = 0; i < 10; ++i)
            taken.insert(text(server.query(server.listen(server.create())).src_addr));
        CHECK(taken.size() == 10);
    }
}

CM_TEST("a loopback address has no device, and only its own host reaches it") {
    const char* ip = GENERATE("127.0.0.1", "::1");
    CHECK(server.query(listen(ip)).node_guid == 0);
    request(GENERATE("192.0.2.2", "2001:db8::2"));
    CHECK(await(client, rejected).status == 28);

    Program neighbor(b);
    neighbor.connect(find_way(neighbor, neighbor.create(), ip));
    const auto route = server.query(await(server, connect_request).id);
    CHECK(text(route.src_addr) == text(address(ip, kPort)));
    CHECK(be64toh(route.node_guid) == 2);
}

CM_TEST("an address that does not resolve") {
    const uint32_t id = client.create();
    CHECK(error_of([&] { client.resolve(id, "203.0.113.1", kPort); }) == ENETUNREACH);
    client.resolve(id, "203.0.113.7", kPort);
    CHECK(static_cast<int>(await(client, address_error).status) == -ENODEV);
    const Time start = link.now;
    client.resolve(id, "192.0.2.9", kPort, 500);
    CHECK(static_cast<int>(await(client, address_error).status) == -ETIMEDOUT);
    CHECK(link.now - start == 500ms);
    client.resolve(id, "192.0.2.9", kPort, 60000);
    CHECK(static_cast<int>(await(client, address_error).status) == -ETIMEDOUT);
    CHECK(link.now - start == 60500ms);
    CHECK_THAT(a.explained, Catch::Matchers::Matches("[^]*ARP .* to 192.0.2.9 got no answer\n"));
    CHECK(client.query(id).node_guid == 0);
    find_way(client, id, "198.51.100.2");
    CHECK(Endpoint::from(client.query(id).src_addr).ip.to_string() == "198.51.100.1");
}

CM_TEST("a host that comes up within the timeout is found") {
    const addressing::Settings settings = b.stack.settings();
    addressing::Settings without = settings;
    without.addresses.erase(without.addresses.begin());
    b.stack.configure(without, link.now);
    client.resolve(client.create(), "192.0.2.2", kPort, 60000);
    run(20s);
    CHECK_FALSE(client.has_events());
    b.stack.configure(settings, link.now);
    await(client, address_resolved);
}

CM_TEST("both ends take the SL from the TOS") {
    const auto [tos, sl] =
        GENERATE(table<uint8_t, int>({{0, 0}, {8, 2}, {16, 6}, {24, 4}, {106, 2}, {224, 0}}));
    listen();
    const uint32_t active = client.create();
    client.set(active, RDMA_OPTION_ID_TOS, tos);
    client.connect(find_way(client, active));
    const uint32_t passive = complete(active);
    CHECK(client.query(active).ib_route[0].sl == sl);
    CHECK(client.qp(active, IBV_QPS_RTR).ah_attr.sl == sl);
    CHECK(server.qp(passive, IBV_QPS_RTR).ah_attr.sl == sl);
}

CM_TEST("the passive end's ACK timeout allows for the device's delay") {
    const auto [option, ours, theirs] =
        GENERATE(table<uint8_t, int, int>({{0, 0, 17}, {14, 14, 16}, {20, 20, 20}, {52, 20, 20}}));
    listen();
    const uint32_t active = client.create();
    client.set(active, RDMA_OPTION_ID_ACK_TIMEOUT, option);
    client.connect(find_way(client, active));
    const uint32_t passive = complete(active);
    CHECK(client.qp(active, IBV_QPS_RTS).timeout == ours);
    CHECK(server.qp(passive, IBV_QPS_RTS).timeout == theirs);
}

CM_TEST("a path record takes the place of route resolution") {
    listen();
    const uint32_t active = client.create();
    client.resolve(active, "192.0.2.2", kPort);
    await(client, address_resolved);
    CHECK(error_of([&] { client.route(active, 0); }) == EINVAL);
    CHECK(client.qp(active, IBV_QPS_RTR).qp_attr_mask & IBV_QP_PKEY_INDEX);
    ibv_path_data record{.path = {.flowlabel_hoplimit = htobe32(77 << 8 | 9),
                                  .tclass = 32,
                                  .qosclass_sl = htobe16(5),
                                  .mtu = 0x80 | IBV_MTU_512,
                                  .packetlifetime = 0x80 | 18}};
    const auto set_path = [&] { client.set(active, RDMA_OPTION_IB_PATH, record, RDMA_OPTION_IB); };
    CHECK(error_of(set_path) == EINVAL);
    record.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    set_path();
    await(client, route_resolved);
    client.connect(active);
    const auto theirs = server.qp(complete(active), IBV_QPS_RTR);
    CHECK(theirs.path_mtu == IBV_MTU_512);
    CHECK(theirs.ah_attr.sl == 5);
    CHECK(theirs.ah_attr.grh.traffic_class == 32);
    CHECK(theirs.ah_attr.grh.flow_label == 77);
    CHECK(client.qp(active, IBV_QPS_RTR).ah_attr.grh.hop_limit == 9);
    CHECK(client.qp(active, IBV_QPS_RTS).timeout == 19);
}

CM_TEST("each end gets the other's ECE options") {
    listen();
    client.connect(find_way(client, client.create()), {}, {0x123456, 0xaabbccdd});
    const Event asked = await(server, connect_request);
    CHECK(asked.ece.vendor_id == 0x123456);
    CHECK(asked.ece.attr_mod == 0xaabbccdd);
    server.accept(asked.id, {}, {0x123456, 0x11});
    const Event answered = await(client, connect_response);
    CHECK(answered.ece.vendor_id == 0x123456);
    CHECK(answered.ece.attr_mod == 0x11);
}

CM_TEST("a program writes events of its own, which leave the backlog alone") {
    const uint32_t listener = listen("0.0.0.0", 1);
    CHECK(error_of([&] { server.write_event(listener, 0, established); }) == EINVAL);
    server.write_event(listener, 0x1122334455667788);
    request();
    run(1s);
    const Event written = await(server, user);
    CHECK(written.status == 5);
    CHECK(wire::load_raw<uint64_t>(reinterpret_cast<const uint8_t*>(&written.param)) ==
          0x1122334455667788);
    REQUIRE(server.has_events());
    const uint32_t passive = await(server, connect_request).id;
    CHECK(error_of([&] { server.write_event(passive, 0); }) == EINVAL);

    for (uint32_t i = 0; i < abi::kMaxCmUserEvents; ++i) server.write_event(listener, i, internal);
    CHECK(error_of([&] { server.write_event(listener, 0); }) == ENOMEM);
    CHECK(server.destroy(listener) == 2);
    CHECK_NOTHROW(server.write_event(server.create(), 0));
}

CM_TEST("there is no subnet administrator to find a service") {
    const uint32_t id = client.create();
    const auto resolve = [&] { client.call(abi::kCmResolveIbService, {.resolve_service = {id}}); };
    CHECK(error_of(resolve) == EINVAL);
    client.bind(id, "192.0.2.1", 0);
    CHECK(error_of(resolve) == EOPNOTSUPP);
}

CM_TEST("an ephemeral port serves again for another peer") {
    const auto resolve = [&](uint16_t port) { client.resolve(client.create(), "192.0.2.1", port); };
    for (int port = 32768; port < 61000; ++port) resolve(1);
    CHECK(error_of([&] { resolve(1); }) == EADDRNOTAVAIL);
    CHECK_NOTHROW(resolve(2));
}

CM_TEST("each reject has its reason, and both ends explain it") {
    int reason = 0;
    std::string ours;
    std::string theirs;
    SECTION("no listener") {
        request();
        std::tie(reason, ours, theirs) =
            std::tuple(8, "nothing listens there", "nothing listens on 192.0.2.2:7174");
    }
    SECTION("a smaller MTU") {
        listen();
        b.mtu = wire::Mtu(3);
        request();
        std::tie(reason, ours, theirs) = std::tuple(26, "MTU", "is 4096, and the device's 1024");
    }
    SECTION("another type of QP") {
        server.listen(server.bind(server.create(RDMA_PS_IB, IBV_QPT_UC), "0.0.0.0", kPort));
        client.connect(find_way(client, client.create(RDMA_PS_IB, IBV_QPT_RC)));
        std::tie(reason, ours, theirs) = std::tuple(28, "type of QP", "type of QP");
    }
    SECTION("a listener on another address") {
        listen("198.51.100.2");
        request();
        std::tie(reason, ours, theirs) =
            std::tuple(28, "another address", "nothing listens on 192.0.2.2:7174");
    }
    SECTION("an accept that fails") {
        listen();
        request();
        const uint32_t passive = await(server, connect_request).id;
        CHECK(error_of([&] { server.accept(passive, {.private_data_len = 197}); }) == EINVAL);
        std::tie(reason, ours, theirs) = std::tuple(28, "the peer's program", "197 bytes");
    }
    SECTION("a QP that is still connected") {
        listen();
        complete(request("192.0.2.2", {.qp_num = 100}));
        client.connect(find_way(client, client.create()), {.qp_num = 100});
        await(client, disconnected);
        std::tie(reason, ours) = std::tuple(10, "still counts as connected");
    }
    SECTION("a listener that ends before it reads the request") {
        const uint32_t listener = listen();
        request();
        run(1s);
        CHECK(server.destroy(listener) == 0);
        CHECK_FALSE(server.has_events());
        std::tie(reason, ours) = std::tuple(28, "the peer's program");
    }
    CHECK(static_cast<int>(await(client, rejected).status) == reason);
    CHECK(a.explained.contains(ours));
    CHECK(b.explained.contains(theirs));
}

CM_TEST("a request beyond the backlog waits for its retry") {
    listen("0.0.0.0", 1);
    request();
    request();
    run(1s);
    server.reject(await(server, connect_request).id);
    CHECK_FALSE(server.has_events());
    CHECK(std::memcmp(await(client, rejected).param.conn.private_data, "no", 3) == 0);
    await(server, connect_request);
}

CM_TEST("a silent peer is unreachable after sixteen requests, and a slow one is awaited") {
    listen();
    const uint32_t active = find_way(client, client.create());
    SECTION("silent") {
        link.loss = 1;
        client.connect(active);
        CHECK(static_cast<int>(await(client, unreachable).status) == -ETIMEDOUT);
        CHECK(a.manager.census().counters.retries == 15);
    }
    SECTION("slow") {
        client.connect(active);
        run(3min);
        complete(active);
    }
}

CM_TEST("data stands in for a lost RTU") {
    listen();
    request();
    const uint32_t passive = await(server, connect_request).id;
    server.accept(passive);
    const auto notify = [&] {
        server.call(RDMA_USER_CM_CMD_NOTIFY, {.notify = {passive, IBV_EVENT_COMM_EST}});
    };
    notify();
    CHECK(EventType{server.event().event} == established);
    CHECK(error_of(notify) == EISCONN);
    CHECK_NOTHROW(server.call(RDMA_USER_CM_CMD_NOTIFY, {.notify = {passive, IBV_EVENT_PATH_MIG}}));
}

CM_TEST("the peer of a program that ends is disconnected") {
    listen();
    complete(request());
    client.exit();
    await(server, disconnected);
    server.exit();
    check_nothing_is_left();
}

CM_TEST("an id is private to its channel, and takes its events along when it moves") {
    const uint32_t listener = listen();
    request();
    request();
    run(1s);
    await(server, connect_request);
    Program other(b);
    CHECK(error_of([&] { other.destroy(listener); }) == EINVAL);
    other.write_event(other.create(), 0);
    const abi::CmArguments migrate{.migrate = {.id = listener}};
    CHECK(error_of([&] { other.call(RDMA_USER_CM_CMD_MIGRATE_ID, migrate, &other); }) == EINVAL);
    CHECK(other.call(RDMA_USER_CM_CMD_MIGRATE_ID, migrate, &server).number == 1);
    CHECK_FALSE(server.has_events());
    CHECK(error_of([&] { server.destroy(listener); }) == EINVAL);
    await(other, user);
    other.accept(await(other, connect_request).id);
    CHECK(other.destroy(listener) == 2);
}

CM_TEST("a look-up finds a UD QP") {
    const uint32_t active = find_way(client, client.create(RDMA_PS_UDP));
    SECTION("with a listener") {
        server.listen(server.bind(server.create(RDMA_PS_UDP), "0.0.0.0", kPort));
        client.connect(active);
        const Event asked = await(server, connect_request);
        CHECK(asked.param.ud.private_data_len == 180);
        server.accept(asked.id, {.qp_num = 200});
        const rdma_ucm_ud_param found = await(client, established).param.ud;
        CHECK(found.qp_num == 200);
        CHECK(found.qkey == 0x01234567);
        CHECK(wire::Gid::from_bytes(found.ah_attr.grh.dgid).to_string() == "192.0.2.2");
    }
    SECTION("with a full backlog") {
        server.listen(server.bind(server.create(RDMA_PS_UDP), "0.0.0.0", kPort), 1);
        client.connect(find_way(client, client.create(RDMA_PS_UDP)));
        client.connect(active);
        CHECK(await(client, unreachable).status == 2);
    }
    SECTION("without") {
        client.connect(active);
        CHECK(await(client, unreachable).status == 1);
    }
}

CM_TEST("an XRC sender connects to an XRC receiver") {
    const uint8_t listener_type = GENERATE(IBV_QPT_XRC_RECV, 0);
    server.listen(server.bind(server.create(RDMA_PS_IB, listener_type), "0.0.0.0", kPort));
    const uint32_t active = find_way(client, client.create(RDMA_PS_IB, IBV_QPT_XRC_SEND));
    client.connect(active);
    const uint32_t passive = complete(active);
    CHECK(client.qp(active, IBV_QPS_RTR).dest_qp_num == passive);
    CHECK_FALSE(client.qp(active, IBV_QPS_RTR).qp_attr_mask & IBV_QP_MIN_RNR_TIMER);
    CHECK(server.qp(passive, IBV_QPS_RTS).qp_attr_mask ==
          (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT));

    // The receiver's QP may be shared, so the connection outlives its id.
    server.destroy(passive);
    run(1min);
    CHECK_FALSE(client.has_events());
    client.disconnect(active);
    CHECK(await(client, disconnected).status == 0);
}

CM_TEST("leaving a group counts the events that were read, and withdraws the rest") {
    const uint32_t id = client.bind(client.create(RDMA_PS_UDP), "192.0.2.1", 0);
    client.set(id, RDMA_OPTION_ID_TOS, uint8_t{8});
    const auto join = [&](const char* group) {
        return client.call(RDMA_USER_CM_CMD_JOIN_IP_MCAST, {.join = {0, 7, address(group), id}});
    };
    const auto leave = [&](uint32_t membership) {
        return client.call(RDMA_USER_CM_CMD_LEAVE_MCAST, {.destroy = {.id = membership}}).number;
    };
    CHECK(error_of([&] { join("192.0.2.2"); }) == EINVAL);
    CHECK(error_of([&] { join("ff0e::1"); }) == EINVAL);
    const uint32_t read = join("239.1.2.3").number;
    const uint32_t unread = join("239.1.2.4").number;
    const Event joined = await(client, multicast_join);
    CHECK(joined.uid == 7);
    CHECK(joined.param.ud.ah_attr.grh.traffic_class == 0);
    CHECK(joined.param.ud.qp_num == 0xffffff);
    CHECK(wire::Gid::from_bytes(joined.param.ud.ah_attr.grh.dgid).to_string() == "239.1.2.3");
    CHECK(leave(unread) == 0);
    CHECK_FALSE(client.has_events());
    CHECK(leave(read) == 1);
    CHECK(client.destroy(id) == 1);
}

CM_TEST("a process has a limited number of ids") {
    uint32_t last = 0;
    for (uint32_t i = 0; i < abi::kMaxCmIds; ++i) last = client.create();
    CHECK(error_of([&] { client.create(); }) == ENOMEM);
    client.destroy(last);
    CHECK_NOTHROW(client.create());
}

CM_TEST("too much private data fails, and the id stays usable") {
    listen();
    const uint32_t active = find_way(client, client.create());
    CHECK(error_of([&] { client.connect(active, {.private_data_len = 57}); }) == EINVAL);
    CHECK(a.explained == "rdma_connect: 57 bytes of private data are more than the 56 that fit\n");
    client.connect(active, {.private_data_len = 56});
    complete(active);
}

CM_TEST("a call that comes just after the peer has given up is no misuse") {
    listen();
    const uint32_t active = request();
    const uint32_t passive = await(server, connect_request).id;
    client.destroy(active);
    run(1s);
    CHECK(error_of([&] { server.qp(passive, IBV_QPS_INIT); }) == EINVAL);
    CHECK(error_of([&] { server.accept(passive); }) == EINVAL);
    CHECK(error_of([&] { server.reject(passive); }) == EINVAL);
    CHECK(b.misuses == 0);
    CHECK(error_of([&] { server.connect(passive); }) == EINVAL);
    CHECK(b.misuses == 1);
}

CM_TEST("every connection opens and closes once, through loss, duplicates and reordering") {
    constexpr size_t kCount = 20;
    link.random.seed(GENERATE(range(0, 30)));
    listen();
    std::vector<uint32_t> actives(kCount);
    for (uint32_t& id : actives) id = find_way(client, client.create());
    link.loss = link.duplication = 0.15;
    link.jitter = 200ms;
    for (const uint32_t id : actives) client.connect(id);

    std::map<std::pair<Program*, uint32_t>, std::vector<EventType>> histories;
    for (const Time limit = link.now + 30min; step(limit);) {
        for (Program* program : {&client, &server}) {
            while (program->has_events()) {
                const Event event = program->event();
                const EventType type{event.event};
                histories[{program, event.id}].push_back(type);
                if (type == connect_request || type == connect_response) program->accept(event.id);
                if (type == established || type == disconnected ||
                    (type == connect_response && link.chance(0.5)))
                    program->disconnect(event.id);
            }
        }
    }
    CHECK(histories.size() == 2 * kCount);
    for (const auto& [whose, history] : histories) {
        CHECK(history ==
              (whose.first == &client
                   ? std::vector{connect_response, disconnected, time_wait_exit}
                   : std::vector{connect_request, established, disconnected, time_wait_exit}));
    }
    client.exit();
    server.exit();
    check_nothing_is_left();
}

CM_TEST("commands in any order and damaged messages fail cleanly and leave nothing behind") {
    link.random.seed(GENERATE(range(0, 20)));
    link.loss = link.duplication = 0.1;
    link.jitter = 20ms;
    const auto below = [&](size_t bound) { return static_cast<uint32_t>(link.random() % bound); };
    std::vector<std::pair<Program*, uint32_t>> ids;
    for (const uint16_t space : {RDMA_PS_TCP, RDMA_PS_UDP})
        server.listen(server.bind(server.create(space), "0.0.0.0", kPort));

    for (int i = 0; i < 3000; ++i) {
        while (ids.size() < 4 || below(40) == 0)
            ids.emplace_back(&client, client.create(below(4) ? RDMA_PS_TCP : RDMA_PS_UDP));
        const auto chosen = ids.end() - 1 - below(4);
        Program& program = *chosen->first;
        const uint32_t id = chosen->second;
        error_of([&] {
            switch (below(16)) {
            case 0: return program.resolve(id, "192.0.2.2", kPort);
            case 1: return program.route(id);
            case 2: return program.connect(id);
            case 3:
            case 4: return program.accept(id);
            case 5: return below(4) ? program.disconnect(id) : program.reject(id);
            case 6:
                if (below(4) == 0) program.destroy(id);
                return;
            case 7: {
                abi::CmArguments noise{};
                for (std::byte& byte : std::as_writable_bytes(std::span(&noise, 1)))
                    byte = std::byte(below(3) ? 0 : below(256));
                noise.listen.id = id;
                program.call(below(25), noise);
                return;
            }
            case 8: {
                if (a.sent.empty()) return;
                Mad mad = a.sent[below(a.sent.size())];
                mad[below(200)] = below(256);
                return b.receive({.source = *wire::Gid::parse("192.0.2.1"),
                                  .destination = *wire::Gid::parse("192.0.2.2")},
                                 mad);
            }
            case 9: ids.emplace_back(&server, server.event().id); return;
            case 10: ids.emplace_back(&client, client.event().id); return;
            default: run(below(100) ? 10ms : 10s);
            }
        });
    }
    CHECK(b.manager.census().counters.received > 0);
    client.exit();
    server.exit();
    check_nothing_is_left();
}

}  // namespace
}  // namespace uroce::cm::test
