executable('verbs-check', 'verbs_check/main.cpp', dependencies: [base, ibverbs, threads])
