// One end of a connection whose other end is set up by hand. It uses plain verbs.
#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "abi/limits.hpp"
#include "base/output.hpp"
#include "base/time.hpp"
#include "client/verbs.hpp"
#include "config/values.hpp"
#include "peer.hpp"
#include "signals.hpp"
#include "status.hpp"

namespace uroce::cli {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

// What the other end calls the buffer, so that it stays the same from run to run.
constexpr uint64_t kBufferAddress = 0x10000000;
constexpr uint32_t kSendDepth = 64;
constexpr uint32_t kReceiveDepth = 1024;
constexpr Duration kReportInterval = 1s;

// The GID that shares the longest prefix with the remote address, RoCE v2 before v1.
int nearest_gid(ibv_context* context, const wire::Gid& remote) {
    std::vector<ibv_gid_entry> entries(abi::kMaxGids);
    entries.resize(
        check(ibv_query_gid_table(context, entries.data(), entries.size(), 0), "list the GIDs"));
    std::erase_if(entries, [&](const ibv_gid_entry& entry) {
        return wire::Gid::from_bytes(entry.gid.raw).is_ipv4() != remote.is_ipv4();
    });
    if (entries.empty())
        fail(EADDRNOTAVAIL, "the device has no IPv4 address; give it one with --config");
    const auto nearness = [&](const ibv_gid_entry& entry) {
        const auto [ours, theirs] = std::ranges::mismatch(entry.gid.raw, remote.bytes);
        const auto bits =
            8 * (ours - entry.gid.raw) +
            (theirs == remote.bytes.end() ? 0 : std::countl_zero<uint8_t>(*ours ^ *theirs));
        return std::pair(bits, entry.gid_type == IBV_GID_TYPE_ROCE_V2);
    };
    return static_cast<int>(std::ranges::max(entries, {}, nearness).gid_index);
}

uint32_t parse_size(const char* option, const std::string& text) {
    const uint64_t size = config::parse_quantity(text, config::kSizeStep);
    if (size > 1U << 31) fail(EINVAL, "{} is above 2 GiB", option);
    return size;
}

// In kb/s, or 0 for no limit.
uint32_t parse_rate_limit(const std::string& text) {
    if (text.empty()) return 0;
    const uint64_t kilobits = config::parse_quantity(text, config::kRateStep) / 1000;
    if (kilobits == 0 || kilobits > UINT32_MAX) fail(EINVAL, "--rate must be 1 kb/s to 4 Tb/s");
    return kilobits;
}

std::vector<uint8_t> counting_bytes(size_t size) {
    std::vector<uint8_t> bytes(size);
    std::iota(bytes.begin(), bytes.end(), 0);
    return bytes;
}

class Peer {
public:
    explicit Peer(const PeerOptions& options)
        : options_(options),
          message_size_(parse_size("--size", options.size)),
          buffer_(counting_bytes(std::max(options.operation.empty() ? 0 : message_size_,
                                          parse_size("--buffer", options.buffer)))) {
        verbs::must(ibv_req_notify_cq(cq_.get(), 0), "arm the CQ");
    }

    void connect() {
        const wire::Gid remote = config::parse_ip(options_.remote);
        ibv_qp_rate_limit_attr limit{.rate_limit = parse_rate_limit(options_.rate)};
        const verbs::Path path{
            .gid_index = options_.gid ? *options_.gid : nearest_gid(context_.get(), remote),
            .mtu = options_.mtu ? ibv_mtu(std::countr_zero(*options_.mtu / 128))
                                : verbs::query_port(context_.get()).active_mtu,
            .psn = options_.own_psn};
        const ibv_gid own = verbs::query_gid(context_.get(), path.gid_index);
        fmt::print("address {}\nqpn     {}\npsn     {}\nmtu     {}\n",
                   wire::Gid::from_bytes(own.raw).to_string(), qp_->qp_num, path.psn,
                   verbs::bytes_of(path.mtu));
        fmt::print("buffer  {:#x}\nlength  {}\nrkey    {:#x}\n", kBufferAddress, buffer_.size(),
                   mr_->rkey);
        flush_output();

        verbs::Endpoint other{.qpn = options_.qpn, .psn = options_.psn};
        std::ranges::copy(remote.bytes, other.gid.raw);
        verbs::connect(qp_.get(), other, path);
        verbs::must(ibv_modify_qp_rate_limit(qp_.get(), &limit), "limit the rate");
        for (uint32_t i = 0; i < kReceiveDepth; ++i) post_receive();
        fmt::print("ready\n");
        flush_output();
    }

    // Until the count, the time limit, a signal or a failed completion.
    void transfer(const CaughtSignals& signals) {
        const Time end = options_.seconds
                             ? start_ + std::chrono::ceil<Duration>(Seconds(*options_.seconds))
                             : kNever;
        while (!failure_ && completed_ < options_.count.value_or(UINT64_MAX) &&
               Clock::now() < end) {
            post_sends();
            const Duration wait =
                reap() ? 0s : std::min(end, reported_at_ + kReportInterval) - Clock::now();
            pollfd ready[] = {{signals.descriptor(), POLLIN}, {channel_->fd, POLLIN}};
            ::poll(ready, std::size(ready),
                   std::chrono::ceil<std::chrono::milliseconds>(std::max(wait, 0ns)).count());
            if (ready[0].revents) break;
            if (ready[1].revents) rearm();
            if (Clock::now() >= reported_at_ + kReportInterval) report_interval();
        }
    }

    void finish() const {
        const double seconds = Seconds(Clock::now() - start_).count();
        fmt::print("total {:.3f} s: {}\n", seconds, rates({Json(), own_status()}, seconds));
        fmt::print("messages completed: {}, with {} bytes\n", completed_, completed_bytes_);
        if (!options_.save.empty()) save();
        flush_output();
        if (failure_) fail(EIO, "a work request failed: {}", ibv_wc_status_str(*failure_));
    }

private:
    void post_receive() const {
        ibv_sge sge{kBufferAddress, static_cast<uint32_t>(buffer_.size()), mr_->lkey};
        verbs::post_receive(qp_.get(), {.sg_list = &sge, .num_sge = 1});
    }

    void post_sends() {
        if (options_.operation.empty()) return;
        ibv_sge sge{kBufferAddress, message_size_, mr_->lkey};
        ibv_send_wr request{.sg_list = &sge,
                            .num_sge = 1,
                            .opcode = options_.operation == "send"    ? IBV_WR_SEND
                                      : options_.operation == "write" ? IBV_WR_RDMA_WRITE
                                                                      : IBV_WR_RDMA_READ,
                            .send_flags = IBV_SEND_SIGNALED};
        request.wr.rdma = {options_.remote_buffer.value_or(0), options_.rkey.value_or(0)};
        for (; posted_ < std::min(completed_ + kSendDepth, options_.count.value_or(UINT64_MAX));
             ++posted_)
            verbs::post_send(qp_.get(), request);
    }

    // Whether there was any completion. A sender counts its own messages, and a sink the other's.
    bool reap() {
        ibv_wc completions[kSendDepth];
        const int count = check(ibv_poll_cq(cq_.get(), kSendDepth, completions), "poll the CQ");
        for (const ibv_wc& completion : std::span(completions, count)) {
            if (completion.status != IBV_WC_SUCCESS) {
                failure_ = completion.status;
                break;
            }
            const bool received = completion.opcode & IBV_WC_RECV;
            if (received) post_receive();
            if (received != options_.operation.empty()) continue;
            ++completed_;
            completed_bytes_ += received ? completion.byte_len : message_size_;
        }
        return count > 0;
    }

    void rearm() const {
        ibv_cq* cq = nullptr;
        void* unused = nullptr;
        verbs::must(ibv_get_cq_event(channel_.get(), &cq, &unused), "wait for a completion");
        ibv_ack_cq_events(cq, 1);
        verbs::must(ibv_req_notify_cq(cq, 0), "arm the CQ");
    }

    // WRITEs and READs complete nothing at their target, so rates come from the QP's counters.
    Json own_status() const {
        const Json status = fetch_status({});
        for (const Json& device : status.at("devices"))
            for (const Json& qp : device.at("qps"))
                if (device.at("name") == ibv_get_device_name(context_->device) &&
                    qp.at("qpn") == qp_->qp_num)
                    return qp;
        fail(ENOENT, "the daemon has too many busier QPs to list this one's counters");
    }

    static std::string rates(const Growth& grown, double seconds) {
        const auto flow = [&](const std::string& direction) {
            return fmt::format("{} frames at {}", grown[direction + "_pkts"],
                               scaled(8 * grown[direction + "_bytes"] / seconds, "b/s"));
        };
        return fmt::format("sent {}, received {}, resent {}, dropped {}", flow("sent"),
                           flow("rcvd"), grown["retransmitted_pkts"], grown["dropped_pkts"]);
    }

    void report_interval() {
        Json status = own_status();
        const Time now = Clock::now();
        if (status != reported_ && (status.at("sent_pkts") != 0 || status.at("rcvd_pkts") != 0))
            fmt::print("{:.0f} s: {}\n", Seconds(now - start_).count(),
                       rates({reported_, status}, Seconds(now - reported_at_).count()));
        flush_output();
        reported_ = std::move(status);
        reported_at_ = now;
    }

    void save() const {
        const std::string action = "write " + options_.save;
        Fd file(check(::open(options_.save.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666), action));
        for (size_t done = 0; done < buffer_.size();)
            done += check(::write(file.get(), &buffer_[done], buffer_.size() - done), action);
        close_output(std::move(file), action);
    }

    const PeerOptions& options_;
    const uint32_t message_size_;
    std::vector<uint8_t> buffer_;
    const verbs::Context context_ = verbs::open_device();
    const verbs::Pd pd_ = verbs::alloc_pd(context_.get());
    const verbs::Mr mr_{verbs::must(ibv_reg_mr_iova2(pd_.get(), buffer_.data(), buffer_.size(),
                                                     kBufferAddress, verbs::kAllAccess),
                                    "register the buffer")};
    const verbs::Channel channel_ = verbs::create_channel(context_.get());
    const verbs::Cq cq_ =
        verbs::create_cq(context_.get(), kSendDepth + kReceiveDepth, channel_.get());
    const verbs::Qp qp_ =
        verbs::create_qp(pd_.get(), cq_.get(), options_.type == "uc" ? IBV_QPT_UC : IBV_QPT_RC,
                         {kSendDepth, kReceiveDepth, 1, 1, 0});

    const Time start_ = Clock::now();
    Time reported_at_ = start_;
    Json reported_;
    uint64_t posted_ = 0;
    uint64_t completed_ = 0;
    uint64_t completed_bytes_ = 0;
    std::optional<ibv_wc_status> failure_;
};

void act_as_peer(const PeerOptions& options) {
    if (options.operation == "read" && options.type == "uc") fail(EINVAL, "UC has no READ");
    if ((options.operation == "write" || options.operation == "read") &&
        !(options.remote_buffer && options.rkey))
        fail(EINVAL, "--send {} needs --remote-buffer and --rkey", options.operation);
    const CaughtSignals signals{SIGINT, SIGTERM, SIGHUP};
    std::signal(SIGXFSZ, SIG_IGN);
    Peer peer(options);
    peer.connect();
    peer.transfer(signals);
    peer.finish();
}

}  // namespace
}  // namespace uroce::cli

int main(int argc, char** argv) try {
    if (argc != 3) uroce::fail(EINVAL, "start this program with `uroce peer`");
    uroce::cli::PeerOptions options = nlohmann::json::parse(argv[1]);
    options.save = argv[2];
    uroce::cli::act_as_peer(options);
    return EXIT_SUCCESS;
} catch (const std::exception& error) {
    uroce::complain("uroce", error.what());
    return EXIT_FAILURE;
}
