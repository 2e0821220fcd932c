// address-probe: makes one addressing verb call for each line that a test types.
//
// A line is `COMMAND KEY=VALUE...`. Its answer is one line of KEY=VALUE, or `errno=N`.
#include <fmt/format.h>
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
    ibv_ah_attr address() const {
        const auto byte = [this](const char* key) { return static_cast<uint8_t>((*this)[key]); };
        return {.grh = {gid("to"), (*this)["flow"], byte("gid"), byte("hops"), byte("tclass")},
                .sl = byte("sl"),
                .is_global = 1,
                .port_num = verbs::kPort};
    }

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
        must(urocedv_query_ah(handles_.at(in["ah"]).get(), &address), "query the handle");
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
        if (qp->qp_type == IBV_QPT_UD) make_ready(qp.get(), {});
        const uint32_t number = qp->qp_num;
        qps_[number] = std::move(qp);
        return fmt::format("qp={}", number);
    }
    std::string connect(const Arguments& in) {
        make_ready(qp(in), {.dest_qp_num = in["peer"],
                            .ah_attr = in.address(),
                            .timeout = static_cast<uint8_t>(in["timeout"])});
        return "";
    }
    std::string arm(const Arguments& in) {
        modify(qp(in), IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE,
               {.path_mig_state = IBV_MIG_REARM,
                .alt_ah_attr = in.address(),
                .alt_port_num = verbs::kPort});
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
    std::string receive(const Arguments&) {
        const ibv_wc& wc = last_received_ = verbs::wait_completion(received_.get());
        post_receive(qps_.at(wc.qp_num).get());
        urocedv_wc_link link{};
        must(urocedv_read_link(received_.get(), &link), "read the link header");
        return fmt::format("status={} qp={} peer={} sl={} mac={} vlan={} priority={} network={}",
                           int{wc.status}, wc.qp_num, wc.src_qp, wc.sl,
                           std::bit_cast<uroce::wire::Mac>(link.smac).to_string(), link.vlan_id,
                           link.priority, int{link.network_type});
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
        return fmt::format("address={} type={}", text_of(entry.gid), entry.gid_type);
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
    void make_ready(ibv_qp* qp, const ibv_qp_attr& path) {
        verbs::connect(qp, {.qpn = path.dest_qp_num}, {.timeout = path.timeout, .retries = 1},
                       path.ah_attr);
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
    verbs::Cq received_ = verbs::create_cq(context_.get(), 256);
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
