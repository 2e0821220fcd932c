transport_needs = [wire, memory]
transport = declare_dependency(
    link_with: static_library('transport',
        'completions.cpp',
        'engine.cpp',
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
    ),
    dependencies: transport_needs,
)
