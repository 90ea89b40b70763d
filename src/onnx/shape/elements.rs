//! The elements of small integer and boolean results: the arithmetic that exporters leave around shapes.

use super::dim::{Dim, all_fixed, position, product};
use super::layout::{AxisSlice, permutation};
use super::operands::{MAX_ELEMENTS, Operands};
use super::rules::selected_sizes;
use crate::onnx::proto::DataType;

/// The elements of a node's first output, which has the given shape and type.
pub fn output_elements(operands: &Operands, shape: &[Dim], element: DataType) -> Option<Vec<Dim>> {
    if !element.is_integer() && element != DataType::Bool {
        return None;
    }
    let count = usize::try_from(product(shape).fixed()?).ok()?;
    if count > MAX_ELEMENTS {
        return None;
    }
    let sizes = all_fixed(shape)?;
    let mut elements = Vec::with_capacity(count);
    for offset in 0..count {
        let result = element_at(operands, &index_at(offset, &sizes), offset)?;
        elements.push(stored_as(result, element));
    }
    Some(elements)
}

/// One element of the output, which is at `index`, and at `offset` in row-major order.
fn element_at(operands: &Operands, index: &[i64], offset: usize) -> Option<Dim> {
    let input = |input| read(operands, input, index);
    let number = |position| input(position)?.fixed();
    let truth = |holds: bool| Dim::Fixed(holds.into());
    Some(match operands.node.standard_op() {
        "Identity" | "Cast" | "CastLike" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => {
            operands.elements(0)?.get(offset)?.clone()
        }
        "Shape" => selected_sizes(operands)?.get(offset)?.clone(),
        "Size" => product(operands.shape(0)?),
        "ConstantOfShape" => {
            let filler = operands.node.attribute("value")?.t.as_ref()?;
            Dim::Fixed(*filler.small_ints()?.first()?)
        }
        "Range" => {
            let distance = operands.scalar(2)?.times(&Dim::Fixed(offset as i64));
            operands.scalar(0)?.plus(&distance)
        }

        "Expand" => input(0)?.clone(),
        "Gather" => gathered(operands, index)?.clone(),
        "Slice" => sliced(operands, index)?.clone(),
        "Concat" => concatenated(operands, index)
            .cloned()
            .unwrap_or(Dim::Unknown),
        "Transpose" => transposed(operands, index)?.clone(),

        "Add" => input(0)?.plus(input(1)?),
        "Sub" => input(0)?.minus(input(1)?),
        "Mul" => input(0)?.times(input(1)?),
        "Div" => input(0)?.divided_by(input(1)?),
        "Mod" => remainder(number(0)?, number(1)?, operands.flag("fmod", false)).into(),
        "Neg" => Dim::Fixed(0).minus(input(0)?),
        "Abs" => number(0)?.checked_abs().into(),
        "Min" => Dim::Fixed(numbers_at(operands, index)?.into_iter().min()?),
        "Max" => Dim::Fixed(numbers_at(operands, index)?.into_iter().max()?),
        "ReduceProd" if operands.shape(0)?.len() == 1 && index.iter().all(|at| *at == 0) => {
            if operands.flag("noop_with_empty_axes", false) {
                return None;
            }
            product(operands.elements(0)?)
        }

        "Equal" => are_equal(input(0)?, input(1)?).map_or(Dim::Unknown, truth),
        "Less" => truth(number(0)? < number(1)?),
        "Greater" => truth(number(0)? > number(1)?),
        "Not" => truth(number(0)? == 0),
        "And" => truth(number(0)? != 0 && number(1)? != 0),
        "Or" => truth(number(0)? != 0 || number(1)? != 0),
        "Where" => match number(0) {
            Some(0) => input(2)?.clone(),
            Some(_) => input(1)?.clone(),
            None => input(1)?.either(input(2)?),
        },
        _ => return None,
    })
}

/// A result as a tensor of this type holds it. One that would wrap around is unknown.
fn stored_as(result: Dim, element: DataType) -> Dim {
    let Dim::Fixed(number) = result else {
        let holds_any_size = matches!(element, DataType::Int32 | DataType::Int64);
        return if holds_any_size { result } else { Dim::Unknown };
    };
    let fits = match element {
        DataType::Bool => return Dim::Fixed((number != 0).into()),
        DataType::Int8 => i8::try_from(number).is_ok(),
        DataType::Uint8 => u8::try_from(number).is_ok(),
        DataType::Int16 => i16::try_from(number).is_ok(),
        DataType::Uint16 => u16::try_from(number).is_ok(),
        DataType::Int32 => i32::try_from(number).is_ok(),
        DataType::Uint32 => u32::try_from(number).is_ok(),
        DataType::Uint64 => number >= 0,
        _ => true,
    };
    if fits { result } else { Dim::Unknown }
}

fn index_at(mut offset: usize, sizes: &[i64]) -> Vec<i64> {
    let mut index = vec![0; sizes.len()];
    for (at, size) in index.iter_mut().zip(sizes).rev() {
        *at = offset as i64 % size;
        offset /= *size as usize;
    }
    index
}

/// The element of an input at `index`, with broadcasting.
fn read<'a>(operands: &'a Operands, input: usize, index: &[i64]) -> Option<&'a Dim> {
    let elements = operands.elements(input)?;
    let shape = operands.shape(input)?;
    let own_axes = &index[index.len().checked_sub(shape.len())?..];
    let mut offset: i64 = 0;
    for (size, at) in shape.iter().zip(own_axes) {
        let size = size.fixed()?;
        if size != 1 {
            offset = offset.checked_mul(size)?.checked_add(*at)?;
        }
    }
    elements.get(usize::try_from(offset).ok()?)
}

fn numbers_at(operands: &Operands, index: &[i64]) -> Option<Vec<i64>> {
    (0..operands.node.inputs.len())
        .map(|input| read(operands, input, index)?.fixed())
        .collect()
}

fn gathered<'a>(operands: &'a Operands, index: &[i64]) -> Option<&'a Dim> {
    let data = operands.shape(0)?;
    let axis = operands.axis(0, data.len())?;
    let (before, rest) = index.split_at_checked(axis)?;
    let (within, after) = rest.split_at_checked(operands.shape(1)?.len())?;
    let wanted = read(operands, 1, within)?.fixed()?;
    let picked = position(wanted, usize::try_from(data[axis].fixed()?).ok()?)?;
    read(operands, 0, &[before, &[picked as i64], after].concat())
}

fn sliced<'a>(operands: &'a Operands, index: &[i64]) -> Option<&'a Dim> {
    let data = operands.shape(0)?;
    let mut source = index.to_vec();
    for slice in AxisSlice::all_of(operands)? {
        let first = slice.taken(&data[slice.axis])?.first;
        source[slice.axis] = first + index[slice.axis] * slice.step;
    }
    read(operands, 0, &source)
}

fn concatenated<'a>(operands: &'a Operands, index: &[i64]) -> Option<&'a Dim> {
    let axis = operands.axis(0, index.len())?;
    let mut source = index.to_vec();
    for input in 0..operands.node.inputs.len() {
        let size = operands.shape(input)?.get(axis)?.fixed()?;
        if source[axis] < size {
            return read(operands, input, &source);
        }
        source[axis] -= size;
    }
    None
}

fn transposed<'a>(operands: &'a Operands, index: &[i64]) -> Option<&'a Dim> {
    let mut source = index.to_vec();
    for (axis, at) in permutation(operands.node, operands.shape(0)?.len())?
        .into_iter()
        .zip(index)
    {
        source[axis] = *at;
    }
    read(operands, 0, &source)
}

/// With `fmod` the result has the sign of the dividend, and otherwise that of the divisor.
fn remainder(dividend: i64, divisor: i64, fmod: bool) -> Option<i64> {
    let rest = dividend.checked_rem(divisor)?;
    if !fmod && rest != 0 && (rest < 0) != (divisor < 0) {
        return Some(rest + divisor);
    }
    Some(rest)
}

fn are_equal(left: &Dim, right: &Dim) -> Option<bool> {
    match (left, right) {
        (Dim::Fixed(left), Dim::Fixed(right)) => Some(left == right),
        // A size is never negative. PyTorch's export of `expand` compares each with -1.
        (Dim::Symbol(_), Dim::Fixed(..0)) | (Dim::Fixed(..0), Dim::Symbol(_)) => Some(false),
        _ if left.is_same_as(right) => Some(true),
        _ => None,
    }
}
