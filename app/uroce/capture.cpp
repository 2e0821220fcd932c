#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cstdio>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/output.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "commands.hpp"
#include "config/values.hpp"
#include "signals.hpp"

namespace uroce::cli {
namespace {

// False at the end of the input, or once whoever reads the output has gone.
bool copy_some(const Fd& from, int to, std::vector<char>& buffer) {
    const ssize_t size = check(::read(from.get(), buffer.data(), buffer.size()), "read frames");
    for (ssize_t done = 0; done < size;) {
        const ssize_t written = ::write(to, &buffer[done], size - done);
        if (written < 0 && errno == EPIPE) return false;
        done += check(written, "write the capture");
    }
    return size > 0;
}

}  // namespace

void capture(const Target& target, const std::string& file, std::optional<double> seconds) {
    using namespace std::chrono;
    const bool to_file = !file.empty() && file != "-";
    if (!to_file && ::isatty(STDOUT_FILENO))
        fail(EINVAL, "name a file, or pipe the capture: uroce capture | wireshark -k -i -");
    // Before connecting, or the socket could take the descriptor of a closed standard output.
    if (!to_file) check(::fcntl(STDOUT_FILENO, F_GETFD), "write the capture");
    abi::Capture request{};
    if (!target.device.empty()) set_text(request.device, config::parse_device_name(target.device));
    std::vector<Fd> stream;
    Fd daemon = target.connect();
    abi::call(daemon.get(), request, {}, &stream);
    Fd output(check(
        to_file ? ::open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666) : ::dup(STDOUT_FILENO),
        "write the capture to " + file));

    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    const CaughtSignals signals{SIGINT, SIGTERM, SIGHUP};
    complain("uroce", "capturing");
    const Time end = seconds ? Clock::now() + ceil<Duration>(duration<double>(*seconds)) : kNever;
    std::vector<char> buffer(1 << 20);
    for (bool more = true; more;) {
        pollfd ready[] = {
            {stream.at(0).get(), POLLIN}, {signals.descriptor(), POLLIN}, {output.get()}};
        const Duration left = std::clamp<Duration>(end - Clock::now(), 0s, 1h);
        if (daemon) ::poll(ready, std::size(ready), ceil<milliseconds>(left).count());
        if (ready[2].revents) return;  // the reader has gone
        // Closing ends the capture. What it holds still comes, so the file ends on a whole frame.
        if (ready[1].revents || left == 0s) {
            daemon = Fd();
            if (ready[1].revents) signals.take();
            signals.restore();
        }
        if (ready[0].revents || !daemon) more = copy_some(stream[0], output.get(), buffer);
    }
    close_output(std::move(output), "write the capture");
}

}  // namespace uroce::cli
