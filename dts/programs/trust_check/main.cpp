// trust-check CASE [NUMBER]: a client that misbehaves, and checks what the device makes of it.
#include <map>

#include "crashes.hpp"
#include "greed.hpp"
#include "isolation.hpp"
#include "misconduct.hpp"

namespace trust_check {
namespace {

void run(std::span<char*> arguments) {
    const auto number = [&] { return std::stoull(arguments.back()); };
    const std::map<std::string_view, std::function<void()>> cases{
        {"foreign-keys", foreign_keys},
        {"foreign-handles", foreign_handles},
        {"fresh-numbers", fresh_numbers},
        {"fresh-memory", fresh_memory},
        {"exec", after_exec},
        {"pid-reuse", after_pid_reuse},
        {"succeed", [&] { succeed(Fd(static_cast<int>(number()))); }},
        {"ring-garbage", ring_garbage},
        {"socket-garbage", socket_garbage},
        {"unread-events", unread_events},
        {"cq-overrun", cq_overrun},
        {"blocking-userfaultfd", blocking_userfaultfd},
        {"write", [] { Pair().require_working(); }},
        {"kills", [&] { kills(number()); }},
        {"outlive", outlive_the_daemon},
        {"all-qps", all_qps},
        {"all-channels", all_channels},
        {"all-contexts", all_contexts},
        {"all-cm-channels", all_cm_channels},
        {"flood", [&] { flood(number()); }},
        {"qps", [&] { many_qps(number()); }},
        {"mrs", [&] { many_mrs(number()); }},
        {"clients", [&] { many_clients(number()); }},
        {"messages", [&] { long_messages(number()); }},
    };
    const auto found = arguments.empty() ? cases.end() : cases.find(arguments[0]);
    if (found == cases.end()) fail(EINVAL, "the first argument must name a case");
    found->second();
}

}  // namespace
}  // namespace trust_check

int main(int argc, char** argv) {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    return trust_check::status_of([&] { trust_check::run({argv + 1, argv + argc}); });
}
