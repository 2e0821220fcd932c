// cm-cycle COUNT [IPV4]: opens and closes that many connections, one after another, each with a
// new id and QP at both ends. Prints how many it made a second.
//
// One thread plays both ends, so that no step overlaps another.
#include <cstdio>
#include <string>

#include "cm_calls.hpp"

namespace {

using namespace rdmacm;

class Cycler {
public:
    explicit Cycler(const char* ip) : ip_(ip) {
        // This one keeps the device open, and with it the PD that librdmacm gives to QPs.
        anchor_ = find_route(client_.get(), port(), ip_);
        cq_ = verbs::create_cq(anchor_->verbs, 4);
    }

    void cycle() {
        const Id active = find_route(client_.get(), port(), ip_);
        create_qp(active.get(), cq_.get());
        must(rdma_connect(active.get(), nullptr), "connect");

        const Id passive(expect(server_.get(), RDMA_CM_EVENT_CONNECT_REQUEST));
        create_qp(passive.get(), cq_.get());
        must(rdma_accept(passive.get(), nullptr), "accept");
        expect(client_.get(), RDMA_CM_EVENT_ESTABLISHED);
        expect(server_.get(), RDMA_CM_EVENT_ESTABLISHED);

        must(rdma_disconnect(active.get()), "disconnect");
        expect(server_.get(), RDMA_CM_EVENT_DISCONNECTED);
        must(rdma_disconnect(passive.get()), "answer the disconnect");
        expect(client_.get(), RDMA_CM_EVENT_DISCONNECTED);
    }

private:
    in_port_t port() const { return rdma_get_src_port(listener_.get()); }

    const char* ip_;
    Channel server_ = create_channel();
    Channel client_ = create_channel();
    Id listener_ = listen(server_.get());
    Id anchor_;
    verbs::Cq cq_;
};

}  // namespace

int main(int argc, char** argv) try {
    const int count = argc == 2 || argc == 3 ? std::atoi(argv[1]) : 0;
    if (count <= 0) uroce::fail(EINVAL, "usage: cm-cycle COUNT [IPV4]");
    Cycler cycler(argc == 3 ? argv[2] : "127.0.0.1");
    const uroce::Time start = uroce::Clock::now();
    for (int i = 0; i < count; ++i) cycler.cycle();
    const std::chrono::duration<double> elapsed = uroce::Clock::now() - start;
    fmt::print("{:.0f} connections/s\n", count / elapsed.count());
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "cm-cycle: %s\n", error.what());
    return 1;
}
