// address-probe: makes one addressing verb call for each line that a test types.
//
// A line is `COMMAND KEY=VALUE...`. Its answer is one line of KEY=VALUE, or `errno=N`.
#include <fmt/format.h>
#include <unistd.h>
#include <uroce/dv.h>

#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <sstream>
#include <vector>

#include "verbs.hpp"
#include "wire/address.hpp"

namespace {

using uroce::wire::Gid;
using verbs::must;

std::string text_of(const ibv_gid& gid) { return Gid::from_bytes(gid.raw).to_string(); }

std::string describe_link(const uint8_t (&mac)[6], uint16_t vlan) {
    return fmt::format("mac={} vlan={}", std::bit_cast<uroce::wire::Mac>(mac).to_string(), vlan);
}

class Arguments {
public:
    explicit Arguments(std::istream& line) {
        for (std::string key; std::getline(line >> std::ws, key, '=');) line >> values_[key];
    }
    bool has(const std::string& key) const { return values_.contains(key); }
    uint32_t operator[](const std::string& key) const {
        return has(key) ? std::stoul(values_.at(key)) : 0;
    }
    ibv_gid gid(const std::string& key) const {
        return std::bit_cast<ibv_gid>(Gid::parse(values_.at(key)).value());
    }
    verbs::Path path() const {
        const auto byte = [this](const char* key) { return static_cast<uint8_t>((*this)[key]); };
        return {.gid_index = byte("gid"),
                .timeout = byte("timeout"),
                .retries = 1,
                .traffic_class = byte("tclass"),
                .flow_label = (*this)["flow"],
                .hop_limit = byte("hops"),
                .service_level = byte("sl")};
    }
    ibv_ah_attr address() const { return verbs::address_of(gid("to"), path()); }

private:
    std::map<std::string, std::string> values_;
};

std::string describe(const ibv_ah_attr& address) {
    const ibv_global_route& grh = address.grh;
    return fmt::format("to={} flow={} gid={} hops={} tclass={} sl={}", text_of(grh.dgid),
                       grh.flow_label, grh.sgid_index, grh.hop_limit, grh.traffic_class,
                       address.sl);
}

class Probe {
public:
    std::string create_ah(const Arguments& in) {
        ibv_ah_attr address = in.address();
        return keep(ibv_create_ah(in["other_pd"] ? other_pd_.get() : pd_.get(), &address));
    }
    // To the sender of the last message.
    std::string reply_ah(const Arguments&) {
        return keep(ibv_create_ah_from_wc(pd_.get(), &last_received_, &inbox_.grh, verbs::kPort));
    }
    std::string query_ah(const Arguments& in) {
        ibv_ah_attr address{};
        urocedv_query_ah(handles_.at(in["ah"]).get(), &address);
        return describe(address);
    }
    std::string destroy_ah(const Arguments& in) {
        must(ibv_destroy_ah(handles_.at(in["ah"]).release()), "destroy the handle");
        return "";
    }

    std::string create_qp(const Arguments& in) {
        ibv_qp_init_attr attributes{.send_cq = sent_.get(),
                                    .recv_cq = received_.get(),
                                    .cap = {16, 16, 1, 1, 0},
                                    .qp_type = static_cast<ibv_qp_type>(in["type"]),
                                    .sq_sig_all = 1};
        verbs::Qp qp(must(ibv_create_qp(pd_.get(), &attributes), "create a QP"));
        if (qp->qp_type == IBV_QPT_UD) make_ready(qp.get(), {}, {});
        const uint32_t number = qp->qp_num;
        qps_[number] = std::move(qp);
        return fmt::format("qp={}", number);
    }
    std::string connect(const Arguments& in) {
        make_ready(qp(in), {in.gid("to"), in["peer"]}, in.path());
        return "";
    }
    std::string arm(const Arguments& in) {
        modify(qp(in), IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE,
               {.path_mig_state = IBV_MIG_REARM,
                .alt_ah_attr = in.address(),
                .alt_port_num = verbs::kPort,
                .alt_timeout = in.path().timeout});
        return "";
    }
    std::string migrate(const Arguments& in) {
        modify(qp(in), IBV_QP_PATH_MIG_STATE, {.path_mig_state = IBV_MIG_MIGRATED});
        return "";
    }
    std::string query_path(const Arguments& in) {
        ibv_qp_attr attributes{};
        ibv_qp_init_attr initial{};
        must(ibv_query_qp(qp(in), &attributes, IBV_QP_AV | IBV_QP_ALT_PATH, &initial), "query");
        return describe(in["alternate"] ? attributes.alt_ah_attr : attributes.ah_attr);
    }
    std::string attach(const Arguments& in) {
        const ibv_gid group = in.gid("group");
        must((in["leave"] ? ibv_detach_mcast : ibv_attach_mcast)(qp(in), &group, 0), "attach");
        return "";
    }

    std::string send(const Arguments& in) {
        ibv_send_wr request{.opcode = IBV_WR_SEND};
        if (in.has("ah")) request.wr.ud = {handles_.at(in["ah"]).get(), in["peer"], verbs::kQkey};
        verbs::post_send(qp(in), request);
        return "";
    }
    std::string sent(const Arguments&) {
        return fmt::format("status={}", int{verbs::wait_completion(sent_.get()).status});
    }
    std::string receive(const Arguments& in) {
        urocedv_wc_info info{};
        ibv_wc& wc = last_received_;
        while (!(in["extended"] ? poll_extended(wc, info)
                                : urocedv_poll_cq(received_.get(), 1, &wc, &info) == 1))
            ::usleep(1000);
        post_receive(qps_.at(wc.qp_num).get());
        return fmt::format("status={} qp={} peer={} sl={} {} priority={} network={} gid={}",
                           int{wc.status}, wc.qp_num, wc.src_qp, wc.sl,
                           describe_link(info.smac, info.vlan_id), info.priority, info.network_type,
                           info.gid_index);
    }

    std::string event(const Arguments&) {
        ibv_async_event event{};
        must(ibv_get_async_event(context_.get(), &event), "get an event");
        ibv_ack_async_event(&event);
        return fmt::format("type={}", int{event.event_type});
    }
    std::string query_gid(const Arguments& in) {
        ibv_gid_entry entry{};
        must(ibv_query_gid_ex(context_.get(), verbs::kPort, in["gid"], &entry, 0), "query a GID");
        urocedv_gid_info info{};
        must(urocedv_query_gid(context_.get(), in["gid"], &info), "query a GID's link");
        return fmt::format("address={} type={} {}", text_of(entry.gid), entry.gid_type,
                           describe_link(info.smac, info.vlan_id));
    }

private:
    ibv_qp* qp(const Arguments& in) const { return qps_.at(in["qp"]).get(); }

    std::string keep(ibv_ah* handle) {
        handles_.emplace_back(must(handle, "create a handle"));
        return fmt::format("ah={}", handles_.size() - 1);
    }
    static void modify(ibv_qp* qp, int mask, ibv_qp_attr attributes) {
        must(ibv_modify_qp(qp, &attributes, mask), "modify the QP");
    }
    static ibv_cq_ex* create_extended_cq(ibv_context* context) {
        if (!urocedv_is_supported(context->device)) uroce::fail(ENODEV, "the device is not uroce");
        ibv_cq_init_attr_ex attributes{.cqe = 256, .wc_flags = IBV_WC_STANDARD_FLAGS};
        return must(ibv_create_cq_ex(context, &attributes), "create a CQ");
    }
    bool poll_extended(ibv_wc& wc, urocedv_wc_info& info) const {
        ibv_poll_cq_attr attributes{};
        if (ibv_start_poll(extended_, &attributes) != 0) return false;
        wc = {.status = extended_->status,
              .qp_num = ibv_wc_read_qp_num(extended_),
              .src_qp = ibv_wc_read_src_qp(extended_),
              .wc_flags = ibv_wc_read_wc_flags(extended_),
              .sl = ibv_wc_read_sl(extended_),
              .dlid_path_bits = ibv_wc_read_dlid_path_bits(extended_)};
        urocedv_wc_read_info(extended_, &info);
        ibv_end_poll(extended_);
        return true;
    }
    void make_ready(ibv_qp* qp, const verbs::Endpoint& peer, const verbs::Path& path) {
        verbs::connect(qp, peer, path);
        for (int i = 0; i < 8; ++i) post_receive(qp);
    }
    void post_receive(ibv_qp* qp) {
        ibv_sge piece{reinterpret_cast<uintptr_t>(&inbox_), sizeof inbox_, region_->lkey};
        verbs::post_receive(qp, {.sg_list = &piece, .num_sge = 1});
    }

    struct {
        ibv_grh grh;
        std::array<char, 64> payload;
    } inbox_{};
    ibv_wc last_received_{};
    verbs::Context context_ = verbs::open_device();
    verbs::Pd pd_ = verbs::alloc_pd(context_.get());
    verbs::Pd other_pd_ = verbs::alloc_pd(context_.get());
    verbs::Mr region_ = verbs::reg_mr(pd_.get(), &inbox_, sizeof inbox_);
    verbs::Cq sent_ = verbs::create_cq(context_.get(), 256);
    ibv_cq_ex* extended_ = create_extended_cq(context_.get());
    verbs::Cq received_{ibv_cq_ex_to_cq(extended_)};
    std::vector<verbs::Ah> handles_;
    std::map<uint32_t, verbs::Qp> qps_;
};

const std::map<std::string, std::string (Probe::*)(const Arguments&)> kCommands{
    {"create_ah", &Probe::create_ah},
    {"reply_ah", &Probe::reply_ah},
    {"query_ah", &Probe::query_ah},
    {"destroy_ah", &Probe::destroy_ah},
    {"create_qp", &Probe::create_qp},
    {"connect", &Probe::connect},
    {"arm", &Probe::arm},
    {"migrate", &Probe::migrate},
    {"query_path", &Probe::query_path},
    {"attach", &Probe::attach},
    {"send", &Probe::send},
    {"sent", &Probe::sent},
    {"receive", &Probe::receive},
    {"event", &Probe::event},
    {"query_gid", &Probe::query_gid},
};

}  // namespace

int main() try {
    Probe probe;
    for (std::string text, command; std::getline(std::cin, text);) {
        std::istringstream line(text);
        line >> command;
        try {
            std::cout << std::invoke(kCommands.at(command), probe, Arguments(line));
        } catch (const uroce::Error& error) {
            std::cout << "errno=" << error.code();
        }
        std::cout << '\n' << std::flush;
    }
} catch (const std::exception& error) {
    std::cerr << "address-probe: " << error.what() << '\n';
    return 1;
}
