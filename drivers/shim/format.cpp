// The few functions of fmt that the shims call, since its shared library needs the C++ one.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

namespace {

[[gnu::used]] std::string (*const kFormat)(fmt::string_view, fmt::format_args) = fmt::vformat;
[[gnu::used]] const auto kAssertFail = fmt::detail::assert_fail;
[[gnu::used]] const auto kThrowError = fmt::detail::throw_format_error;

}  // namespace
