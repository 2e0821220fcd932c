// The control plane's side of a QP. An XRC receive QP can have handles in several contexts.
#pragma once

#include <set>

#include "objects/context.hpp"
#include "transport/qp.hpp"

namespace uroce::objects {

std::string_view name_of(ibv_qp_type type);

class QueuePair {
public:
    // Where one handle's async events and explanations go.
    struct Listener {
        EventSource* events;
        Owner owner;
    };

    // Fills in the number and the callbacks of `setup`.
    QueuePair(Device& device, unsigned worker, transport::QpSetup setup, const Listener& first);
    QueuePair(const QueuePair&) = delete;
    ~QueuePair();
    // Takes the QP from its worker, and returns how many completions it has made.
    abi::CompletionCounts end();
    // Ends many QPs of one device in few of the workers' turns.
    static void end_all(EndingQps qps);

    void add_listener(const Listener& listener);
    void remove_listener(const EventSource& events);
    const Owner& owner() const { return listeners_.front().owner; }
    // Null until the QP is connected.
    const fault::Connection* connection() const { return connection_.qpn ? &connection_ : nullptr; }

    // May throw Unresolved.
    abi::ModifyQp::Reply modify(ibv_qp_attr attributes, uint32_t mask);
    ibv_qp_attr query();
    void force_error(const std::string& rule);

    void attach(const wire::Gid& group);
    void detach(const wire::Gid& group);
    bool is_attached() const { return !groups_.empty(); }

    Device& device;

private:
    static void stop(std::span<QueuePair* const> qps);
    transport::QpSetup completed(transport::QpSetup setup);
    void raise(ibv_event_type event) const;
    void explain(abi::Blame blame, const std::string& text) const;
    addressing::Path resolve(const ibv_ah_attr& vector, uint32_t peer_qpn);
    void note_connection(const transport::Modification& change);

    // Changed only on the worker, which reads them.
    std::vector<Listener> listeners_;
    std::set<wire::Gid> groups_;
    bool stopped_ = false;
    fault::Connection connection_;

public:
    transport::Qp qp;
};

}  // namespace uroce::objects
