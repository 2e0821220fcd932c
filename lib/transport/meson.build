transport_needs = [wire, memory]
transport = declare_dependency(
    link_with: static_library('transport',
        'completions.cpp',
        'congestion.cpp',
        'engine.cpp',
        'explain.cpp',
        'pacer.cpp',
        'qp.cpp',
        'qp_transitions.cpp',
        'receive_queue.cpp',
        'receiver.cpp',
        'replies.cpp',
        'requester.cpp',
        'requester_responses.cpp',
        'responder.cpp',
        'send_queue.cpp',
        dependencies: transport_needs,
        # Lets the compiler inline calls within a file, although the code is position-independent.
        gnu_symbol_visibility: 'hidden',
    ),
    dependencies: transport_needs,
)
