// TVM includes the driver API, and uses none of it.
#pragma once
