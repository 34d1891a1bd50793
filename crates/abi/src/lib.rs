//! The C layouts, constants and symbols that verbs programs are compiled against.
