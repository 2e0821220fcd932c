# What is installed besides the programs. No file names the prefix, so that it can be moved.
man = get_option('mandir') / 'man1'
custom_target('command-pages',
    command: [python, files('../buildtools/document_commands.py'), '@OUTDIR@', launcher, daemon],
    output: ['uroce.1', 'dpdk-uroce.1', 'commands.md'],
    install: true,
    install_dir: [man, man, false],
)

configure_file(input: 'uroce.pc.in', output: 'uroce.pc',
    configuration: {'version': meson.project_version(), 'includedir': get_option('includedir')},
    install_dir: 'share/pkgconfig',
)
install_data('completion.bash', rename: 'uroce', install_dir: 'share/bash-completion/completions')
install_symlink('dpdk-uroce', pointing_to: 'uroce', install_dir: 'share/bash-completion/completions')
install_data('uroce.service', install_dir: 'lib/systemd/system')
install_data('sysusers.conf', rename: 'uroce.conf', install_dir: 'lib/sysusers.d')

install_data('../README.md', '../CHANGELOG.md', '../LICENSE', install_dir: 'share/doc/uroce')
foreach folder : ['docs', 'config', 'examples']
    install_subdir('..' / folder, install_dir: 'share/doc/uroce')
endforeach
