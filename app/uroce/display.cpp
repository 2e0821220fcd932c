#include "display.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace uroce::cli {

std::string scaled(double value, std::string_view unit) {
    constexpr std::string_view kPrefixes[] = {"", "k", "M", "G", "T", "P", "E"};
    size_t power = 0;
    for (; value >= 999.5 && power + 1 < std::size(kPrefixes); ++power) value /= 1000;
    return std::string(trim(fmt::format("{:.3g} {}{}", value, kPrefixes[power], unit)));
}

std::string table(const std::vector<Row>& rows, size_t indent) {
    if (rows.size() < 2) return "";
    std::vector<size_t> widths(rows[0].size());
    for (const Row& row : rows)
        for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
    widths.back() = 0;

    std::string text;
    for (const Row& row : rows) {
        text.append(indent, ' ');
        for (size_t i = 0; i < row.size(); ++i)
            text += fmt::format("{:{}}{}", printable(row[i]), widths[i],
                                i + 1 < row.size() ? "  " : "\n");
    }
    return text;
}

}  // namespace uroce::cli
