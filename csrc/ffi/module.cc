// jax_sdpa._native. jax_sdpa/_native.pyi describes it.
#include <nanobind/nanobind.h>

#include "driver.h"
#include "handler.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.def("handlers", [] {
    nb::dict stages, handlers;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(jax_sdpa_load_v1));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(jax_sdpa_launch_v1));
    handlers["jax_sdpa_launch_v1"] = stages;
    return handlers;
  });
  module.def("late_loads", sdpa::launcher::late_loads);
  module.def("driver_version", sdpa::driver::version);
  module.def("card", [](int ordinal) {
    sdpa::driver::Card card = sdpa::driver::card(ordinal);
    return nb::make_tuple(card.major, card.minor, card.multiprocessors, card.shared_bytes);
  });
}
