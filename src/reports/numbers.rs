//! Sizes, shares and errors, as people read them.

/// In decimal units, as the hub shows sizes.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub fn percent_of(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole as f64)
}

/// A measured error, to three digits. `f64::MAX` stands for an output that cannot be compared.
pub fn figure(value: f64) -> String {
    match value {
        f64::MAX => "broken".to_owned(),
        0.0 => "0".to_owned(),
        0.001..1000.0 => {
            let decimals = (2.0 - value.log10().floor()) as usize;
            format!("{value:.decimals$}")
        }
        _ => format!("{value:.2e}"),
    }
}

#[cfg(test)]
mod tests {
    use super::figure;

    #[test]
    fn a_figure_has_three_digits() {
        let values = [0.0, 0.000_123_4, 0.012_34, 1.234, 123.4, 1234.0, f64::MAX];
        let expected = ["0", "1.23e-4", "0.0123", "1.23", "123", "1.23e3", "broken"];
        assert_eq!(values.map(figure), expected);
    }
}
