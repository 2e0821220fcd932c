// Live rates: the difference between two statuses.
#include <sys/ioctl.h>

#include <algorithm>
#include <functional>
#include <map>
#include <thread>

#include "base/error.hpp"
#include "base/output.hpp"
#include "base/time.hpp"
#include "status.hpp"

namespace uroce::cli {
namespace {

constexpr size_t kQpsWithoutTerminal = 20;
// Home, erase, and no wrapping of long lines; then wrapping again.
constexpr std::string_view kBeginScreen = "\033[H\033[J\033[?7l";
constexpr std::string_view kEndScreen = "\033[?7h";

struct Sample {
    Json status;
    Time time = Clock::now();
};

class Interval {
public:
    Interval(const Sample& start, const Sample& end, const std::string& only_device)
        : seconds_(std::chrono::duration<double>(end.time - start.time).count()) {
        if (start.status.at("pid") != end.status.at("pid")) fail(ESRCH, "the daemon has ended");
        const Json& devices = end.status.at("devices");
        for (size_t i = 0; i < devices.size(); ++i) {
            if (!only_device.empty() && devices[i].at("name") != only_device) continue;
            add_device(start.status.at("devices").at(i), devices[i]);
            add_qps(start.status.at("devices").at(i), devices[i]);
        }
    }

    size_t device_count() const { return devices_.size() - 1; }

    std::string text(size_t most_qps) const {
        std::vector<Row> qps{{"DEVICE"}};
        qps[0].insert(qps[0].end(), kQpHeading.begin(), kQpHeading.end());
        qps[0].insert(qps[0].end(), {"SENT", "RECEIVED", "RESENT/s", "DROPS/s"});
        for (const auto& [bytes, row] : qps_by_bytes_)
            if (qps.size() <= most_qps) qps.push_back(row);
        return table(devices_) + "\n" + table(qps);
    }

private:
    std::string rate(double count) const { return scaled(count / seconds_); }
    std::string bit_rate(double bytes) const { return scaled(8 * bytes / seconds_, "b/s"); }

    void add_device(const Json& before, const Json& now) {
        const Growth grown(before.at("counters"), now.at("counters"));
        double drops = 0;
        for (const auto& [name, value] : now.at("counters").items())
            if (name.find("_drop_") != name.npos || name == "out_of_sequence") drops += grown[name];
        devices_.push_back({cell(now.at("name")), cell(now.at("link")),
                            cell(now.at("objects").at("qps")), bit_rate(grown["sent_bytes"]),
                            rate(grown["sent_pkts"]), bit_rate(grown["rcvd_bytes"]),
                            rate(grown["rcvd_pkts"]), rate(grown["retransmitted_pkts"]),
                            rate(drops), rate(grown["rp_cnp_handled"])});
    }

    void add_qps(const Json& before, const Json& now) {
        std::map<uint32_t, Json> earlier;
        for (const Json& qp : before.at("qps")) earlier[qp.at("qpn")] = qp;
        const bool all_were_listed = before.at("objects").at("qps") <= earlier.size();
        for (const Json& qp : now.at("qps")) {
            if (!all_were_listed && !earlier.contains(qp.at("qpn"))) continue;
            const Growth grown(earlier[qp.at("qpn")], qp);
            Row row = identify_qp(qp);
            row.insert(row.begin(), cell(now.at("name")));
            row.insert(row.end(), {bit_rate(grown["sent_bytes"]), bit_rate(grown["rcvd_bytes"]),
                                   rate(grown["retransmitted_pkts"]), rate(grown["dropped_pkts"])});
            qps_by_bytes_.emplace(grown["sent_bytes"] + grown["rcvd_bytes"], row);
        }
    }

    double seconds_;
    std::vector<Row> devices_{{"DEVICE", "LINK", "QPS", "SENT", "FRAMES/s", "RECEIVED", "FRAMES/s",
                               "RESENT/s", "DROPS/s", "CNPS/s"}};
    std::multimap<double, Row, std::greater<>> qps_by_bytes_;
};

void show(const Interval& interval) {
    if (winsize size{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0) {
        // Two headings, the gap between the tables, and the cursor's line.
        const size_t taken = interval.device_count() + 4;
        fmt::print("{}{}{}", kBeginScreen,
                   interval.text(std::max<size_t>(size.ws_row, taken) - taken), kEndScreen);
    } else {
        fmt::print("{}\n", interval.text(kQpsWithoutTerminal));
    }
    flush_output();
}

}  // namespace

void top(const Target& target, const TopOptions& options) {
    const std::string device = target.device_name();
    if (!device.empty()) check_device(target.connect(), device);
    Sample last{fetch_status(target)};
    for (uint64_t shown = 0; !options.count || shown < *options.count; ++shown) {
        std::this_thread::sleep_for(std::chrono::duration<double>(options.seconds));
        Sample next{fetch_status(target)};
        show(Interval(last, next, device));
        last = std::move(next);
    }
}

}  // namespace uroce::cli
