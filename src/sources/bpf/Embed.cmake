# Writes to OUTPUT a C file that defines NAME as the bytes of INPUT, and NAME_size.
file(READ ${INPUT} bytes HEX)
string(REGEX REPLACE ".." "0x\\0," bytes ${bytes})
file(WRITE ${OUTPUT} "_Alignas(8) const unsigned char ${NAME}[] = { ${bytes} };\n"
                     "const unsigned long ${NAME}_size = sizeof(${NAME});\n")
