// The daemon's account of itself, as `uroce status --json` prints it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "commands.hpp"
#include "display.hpp"

namespace uroce::cli {

using Json = nlohmann::ordered_json;

Json fetch_status(const Target& target);
std::string cell(const Json& value);

// The first columns of a table of QPs: which one it is, and whose.
inline const Row kQpHeading{"QP", "TYPE", "STATE", "PEER", "PID", "PROCESS"};
Row identify_qp(const Json& qp);

// How much each counter of `now` has grown. Those of a QP that is new start from 0.
class Growth {
public:
    Growth(const Json& before, const Json& now) : before_(before), now_(now) {}

    double operator[](const std::string& counter) const {
        const uint64_t earlier = before_.contains(counter) ? before_[counter].get<uint64_t>() : 0;
        const uint64_t later = now_.at(counter);
        return static_cast<double>(later >= earlier ? later - earlier : later);
    }

private:
    const Json& before_;
    const Json& now_;
};

}  // namespace uroce::cli
