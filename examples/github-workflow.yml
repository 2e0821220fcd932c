# Runs a project's RDMA tests on uroce. Save it as .github/workflows/rdma.yml, set the repository
# variable UROCE_URL to uroce's git URL, and put your own command in the last step.
name: RDMA tests
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    container: gcc:16
    env:
      UROCE_URL: ${{ vars.UROCE_URL }}
    steps:
      - name: Install uroce
        run: |
          apt-get update -qq && apt-get install -qqy git ca-certificates
          git clone --depth 1 "$UROCE_URL" /tmp/uroce
          /tmp/uroce/devtools/install-packages build demo
          meson setup /tmp/uroce/build /tmp/uroce
          meson install -C /tmp/uroce/build
      - uses: actions/checkout@v4
      - name: Test
        run: |
          uroce doctor
          uroce run --explain -- ibv_devinfo
