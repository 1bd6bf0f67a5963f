/* The innermost function of image-calls, which some builds put in a shared library. */
#pragma once

int leaf(int value);
