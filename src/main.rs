fn main() -> std::process::ExitCode {
    qbuild::main()
}
