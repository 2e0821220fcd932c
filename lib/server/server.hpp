// The control plane: devices, and the sessions that use them.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "objects/device.hpp"
#include "objects/services.hpp"
#include "server/cm_service.hpp"
#include "server/session.hpp"
#include "server/sysfs.hpp"

namespace uroce::server {

class Server {
public:
    struct Options {
        Fd listener;
        std::optional<gid_t> group;
        // How long to outlast the last client. For ever if unset.
        std::optional<Duration> linger;
        Fd capture;
        std::string capture_name;
    };

    // One attachment for each of the configuration's devices. The workers must not run yet.
    Server(objects::Services& services, const config::Config& config,
           std::vector<objects::Attachment> attachments, Options options);
    // Serves until the loop is stopped or the daemon has lingered, then ends every session.
    void run();

    // An empty name means the first.
    objects::Device& device(std::string_view name);
    void add_fault(const fault::Rule& rule);
    void update_post_faults();
    worker::Capture::Id start_capture(Fd output, std::optional<unsigned> device,
                                      worker::Capture::OnFailure on_failure = {});
    // Returns the errno with which writing Options::capture has failed, or 0.
    int flush_capture();
    abi::Hold::Reply hold(Session& session, const abi::Hold& request);
    // Stops serving, and returns the listening socket for a daemon that replaces this one.
    Fd retire(const Session& asker);
    // The folder that stands in for /sys.
    const std::string& sysfs(bool with_fresh_counters);
    void forget(Session& session) { sessions.erase(&session); }

    objects::Services& services;
    objects::Accounts accounts;
    std::deque<objects::Device> devices;
    std::optional<CmService> cm;  // set once the devices exist
    std::map<Session*, std::shared_ptr<Session>> sessions;

private:
    void listen(std::optional<objects::EventLoop::Watch>& watch, const Fd& listener,
                bool admits_anybody);
    void accept(std::optional<objects::EventLoop::Watch>& watch, const Fd& listener,
                bool admits_anybody);
    void open_guest_socket();
    void stop_listening();
    bool watch_descendant();
    bool is_in_group(int socket) const;
    void update_sysfs();
    Time tick(Time now);

    Options options_;
    const uint64_t mark_;
    std::optional<objects::EventLoop::Watch> listening_;
    Sysfs sysfs_;
    // Serves whoever knows its name: the programs of root's commands, once they have changed user.
    std::string guest_path_;
    Fd guest_listener_;
    std::optional<objects::EventLoop::Watch> listening_to_guests_;
    // One of the processes for which an on-demand daemon stays, when no session holds it.
    Fd descendant_;
    std::optional<objects::EventLoop::Watch> descendant_end_;
    // A client has used this daemon's devices or folders, so another daemon cannot replace it.
    bool is_depended_on_ = false;
    bool is_serving_ = false;
    int capture_error_ = 0;
    Time idle_deadline_ = kNever;
};

}  // namespace uroce::server
