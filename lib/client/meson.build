client = declare_dependency(dependencies: [base, ibverbs])
