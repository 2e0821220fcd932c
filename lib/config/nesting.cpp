#include "config/nesting.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace uroce::config {
namespace {

constexpr int kMaxDepth = 16;
// toml++ compares each table that a dotted key or a [[header]] makes with all those before it.
constexpr int kMaxDots = 32768;
constexpr int kMaxHeaders = 32768;

// The position of the last quote of the string that starts at `start`.
size_t end_of_string(std::string_view text, size_t start) {
    const char mark = text[start];
    const bool multi_line = text.substr(start, 3) == std::string(3, mark);
    const std::string end(multi_line ? 3 : 1, mark);
    size_t at = start + end.size();
    while (at < text.size() && !text.substr(at).starts_with(end))
        at += mark == '"' && text[at] == '\\' ? 2 : 1;
    // Its own text may end in quotes.
    return multi_line ? std::min(text.find_first_not_of(mark, at), text.size()) - 1 : at;
}

}  // namespace

void check_nesting(std::string_view text, const std::string& file_name) {
    int brackets = 0;
    int key_parts = 1;
    int dots = 0;
    int headers = 0;
    for (size_t at = 0; at < text.size(); ++at) {
        // The one table that a file may have tens of thousands of, which costs toml++ no search.
        constexpr std::string_view kNeighbor = "[[device.neighbor]]";
        if (text.substr(at).starts_with(kNeighbor)) {
            at += kNeighbor.size() - 1;
            continue;
        }
        const char c = text[at];
        if (c == '"' || c == '\'') at = end_of_string(text, at);
        if (c == '#') at = std::min(text.find('\n', at), text.size()) - 1;
        if (c == '[' || c == '{') ++brackets;
        if (c == ']' || c == '}') --brackets;
        if (c == '.') ++key_parts;
        if (c == '.' && ++dots > kMaxDots)
            fail(EFBIG, "{} has over {} dots in its keys; is it a configuration file?", file_name,
                 kMaxDots);
        if (c == '[' && text.substr(at, 2) == "[[" && ++headers > kMaxHeaders)
            fail(EFBIG, "{} has over {} [[tables]]; is it a configuration file?", file_name,
                 kMaxHeaders);
        if (c == '\n' || c == ',' || c == '=') key_parts = 1;
        if (std::max(brackets, key_parts) > kMaxDepth)
            fail(EINVAL, "{}:{}: this nests more than {} deep; is it a configuration file?",
                 file_name, 1 + std::ranges::count(text.substr(0, at), '\n'), kMaxDepth);
    }
}

}  // namespace uroce::config
