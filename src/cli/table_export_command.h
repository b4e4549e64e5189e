#pragma once

#include "cli/arguments.h"

namespace convoy {

/// `convoy checkpoint export DIR FILE --table NAME`. Returns the exit code.
int run_table_export(const Arguments& arguments);

}  // namespace convoy
