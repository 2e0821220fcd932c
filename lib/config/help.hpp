// Lays out --help. buildtools/document_commands.py and packaging/completion.bash read this layout.
#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <functional>
#include <sstream>
#include <string>
#include <utility>

namespace uroce::help {

inline constexpr size_t kWidth = 80;
inline constexpr size_t kMeaningColumn = 24;

// Appends the words of `text` to `line`, and starts further lines `indent` columns in.
inline std::string wrap(std::string line, const std::string& text, size_t indent) {
    std::string lines;
    std::istringstream words(text);
    for (std::string word; words >> word; line += word) {
        if (line.size() > indent && line.size() + 1 + word.size() > kWidth)
            lines += std::exchange(line, "") + '\n';
        line.resize(line.size() > indent ? line.size() + 1 : indent, ' ');
    }
    return lines + line + '\n';
}

inline std::string row(const std::string& term, const std::string& meaning) {
    const std::string start = "  " + term;
    if (start.size() + 2 <= kMeaningColumn) return wrap(start, meaning, kMeaningColumn);
    return start + '\n' + wrap("", meaning, kMeaningColumn);
}

// CLI11 puts its own notation for the validators after a colon.
inline std::string value_of(const CLI::Option& option) {
    const std::string name = option.get_type_name();
    return name.substr(0, name.find(':'));
}

inline std::string term_of(const CLI::Option& option) {
    if (!option.nonpositional()) return value_of(option);
    if (option.get_positional())
        return fmt::format("[-{}] {}", option.get_snames().at(0), value_of(option));
    const std::string names = option.get_name(false, true);
    return value_of(option).empty() ? names : names + ' ' + value_of(option);
}

inline std::string usage_of(const CLI::App& command) {
    if (!command.get_subcommands({}).empty()) return " COMMAND [OPTION]...";
    std::string required, arguments;
    for (const CLI::Option* option : command.get_options()) {
        if (!option->get_positional()) {
            if (option->get_required()) required += ' ' + term_of(*option);
            continue;
        }
        const std::string value = value_of(*option);
        arguments += option->get_required() ? ' ' + value : " [" + value + ']';
        if (option->get_expected_max() > 1) arguments += "...";
    }
    if (command.get_prefix_command()) arguments = " -- PROGRAM [ARG]...";
    return required + " [OPTION]..." + arguments;
}

// A description's first line is its summary, and each further line is a paragraph.
inline std::string summary_of(const CLI::App& command) {
    const std::string description = command.get_description();
    return description.substr(0, description.find('\n'));
}

inline std::string format(const CLI::App* command, const std::string& name,
                          CLI::AppFormatMode /*mode*/) {
    std::string text = wrap("", summary_of(*command) + '.', 0);
    text += fmt::format("Usage: {}{}\n", name, usage_of(*command));
    std::istringstream paragraphs(command->get_description().substr(summary_of(*command).size()));
    for (std::string paragraph; std::getline(paragraphs >> std::ws, paragraph);)
        text += '\n' + wrap("", paragraph, 0);

    const auto add_section = [&](const std::string& title, const std::string& rows) {
        if (!rows.empty()) text += fmt::format("\n{}:\n{}", title, rows);
    };
    const auto rows_where = [&](const std::function<bool(const CLI::Option*)>& belongs) {
        std::string rows;
        for (const CLI::Option* option : command->get_options(belongs))
            rows += row(term_of(*option), option->get_description());
        return rows;
    };
    std::string commands;
    for (const CLI::App* below : command->get_subcommands({}))
        commands += row(below->get_name(), summary_of(*below));
    add_section("Commands", commands);
    add_section("Arguments", rows_where(&CLI::Option::get_positional));
    add_section("Required options", rows_where([](const CLI::Option* option) {
                    return !option->get_positional() && option->get_required();
                }));
    for (const std::string& group : command->get_groups())
        add_section(group, rows_where([&](const CLI::Option* option) {
                        return !option->get_positional() && !option->get_required() &&
                               option->get_group() == group;
                    }));
    return text + '\n' + command->get_footer() + '\n';
}

}  // namespace uroce::help
