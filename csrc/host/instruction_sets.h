// Chooses among the builds of the kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "host/kernels.h"

namespace ts {

// The names of the builds that this CPU runs, best first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for any other name.
const Kernels& kernels_for(const std::string& name);

}  // namespace ts
